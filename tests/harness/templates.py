"""Real chat templates, from llama.cpp's source package, which `make test` downloads."""

import re
import sys
import tarfile
from functools import cache
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer

from draftmesh.services.gateway.prompt.encoder import PromptEncoder
from draftmesh.shared.model_files import open_model

_FOLDER = Path(sys.prefix, "share/llama-cpp")
_TAG = re.compile(r"""<[|\uff5c][^<>\s'"{}]+>|<\w+\|>|</?(?:think|tool_call|tool_response)>|\[/?[A-Z_]{4,}\]""")


@cache
def real_templates():
    """The source of each, by its file's stem."""
    if not (package := max(_FOLDER.glob("*.tar.gz"), default=None)):
        pytest.skip(f"llama.cpp's source package is not in {_FOLDER}; `make test` downloads it")
    with tarfile.open(package, "r|gz") as archive:
        return {
            Path(member.name).stem: archive.extractfile(member).read().decode()
            for member in archive
            if re.search(r"/models/templates/.*\.jinja$", member.name)
        }


def encoder_for(source, model, folder):
    """The encoder of `model`'s vocabulary, with this template and a token for each of its tags."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tags = sorted(set(_TAG.findall(source)) | {"<think>"})
    # As in Qwen's and DeepSeek's tokenizers, only the tags with an ASCII bar or square brackets are special.
    tokenizer.add_tokens([AddedToken(tag, special=bool(set(tag) & set("|[")), normalized=False) for tag in tags])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}')
    (folder / "chat_template.jinja").write_text(source)
    return PromptEncoder(open_model(str(folder)))
