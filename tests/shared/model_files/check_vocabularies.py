"""Compares our token ids with llama.cpp's own fixtures: python -m tests.shared.model_files.check_vocabularies FOLDER

FOLDER is `models/` in llama.cpp's source. The exit code is 1 if a vocabulary that we accept gives other ids, or if one
that the served families need is missing or refused.
"""

import sys
from pathlib import Path

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files import open_model

SEPARATOR = "\n__ggml_vocab_test__\n"
NEEDED = {f"ggml-vocab-{name}.gguf" for name in ("llama-bpe", "llama-spm", "qwen2", "qwen35", "phi-3", "gemma-4")}


def mismatches(path):
    tokenizer = open_model(str(path)).tokenizer(control_tokens=False)
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{path}.out").read_text().splitlines()
    wanted = [list(map(int, line.split())) for line in lines]
    cases = zip(texts, wanted, strict=True)
    return [text for text, ids in cases if tokenizer.encode(text, add_special_tokens=False).ids != ids], len(texts)


def main(folder):
    failed, compared = False, set()
    for path in sorted(texts.with_suffix("") for texts in Path(folder).glob("ggml-vocab-*.gguf.inp")):
        try:
            wrong, count = mismatches(path)
        except DraftmeshError as error:
            print(f"refused: {error}")
            continue
        print(f"{path.name}: {count - len(wrong)} of {count} equal", *map(repr, wrong))
        failed |= bool(wrong)
        compared.add(path.name)
    if missing := NEEDED - compared:
        print("not compared:", *sorted(missing))
    return failed or bool(missing)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
