"""Running an answer through the worker's masks, in every format and with each way to tokenize its tags."""

import re
import shutil
from dataclasses import replace

import numpy as np
from tokenizers import AddedToken, Tokenizer

from draftmesh.services.gateway.formats.built_in import BUILT_IN, PROMPTED, THINK
from draftmesh.services.gateway.formats.tools import plan_tool_use
from draftmesh.services.gateway.prompt.grammar import Answer, grammar_for
from draftmesh.services.worker.sampling.grammar import GrammarCompiler
from draftmesh.shared.model_files import open_model
from tests.harness.tool_models import parsed_tools

END = 2
FORMATS = {
    name: replace(each, reasoning=each.reasoning or THINK) for name, each in (BUILT_IN | {"prompted": PROMPTED}).items()
}
TAG_KINDS = ["spelled", "plain", "special"]
"""A format's tags are several tokens each, or added tokens as in Qwen's tokenizer, or special ones as in Gemma's."""


def tags_of(formats):
    literals = "".join(text for each in formats for text in (*each.calls.literals(), *each.text_literals()))
    tags = re.findall(r'</?\|?[\w:|"\u2581\uff5c]+>|\[[A-Z_]+\]', literals)
    return sorted(
        {"\uff5cDSML\uff5c", *(tag for tag in tags if not re.search("DSML|function>|parameter>|invoke", tag))}
    )


class Masks:
    """The tokenizer in `model`, with the formats' tags added as `kind` says. `<table>` is always a plain tag."""

    def __init__(self, model, folder, kind):
        self.kind = kind
        self.tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        tags = [] if kind == "spelled" else tags_of(FORMATS.values())
        self.tokenizer.add_tokens([AddedToken(tag, special=kind == "special", normalized=False) for tag in tags])
        self.tokenizer.add_tokens(["<table>"])
        self.tokenizer.save(str(folder / "tokenizer.json"))
        shutil.copy(model / "tokenizer_config.json", folder)
        added = self.tokenizer.get_added_tokens_decoder().items()
        self.markup = {token.content: i for i, token in added if token.special}
        self.plain_tags = {token.content: i for i, token in added if not token.special}
        self.size = self.tokenizer.get_vocab_size()
        self.compiler = GrammarCompiler(open_model(str(folder)), self.size, frozenset([END]))

    def grammar(self, format, choice, functions, *, reasoning="may open", schema=None, parallel=True):
        use = plan_tool_use(parsed_tools(*functions), choice, parallel)
        return grammar_for(schema, use, Answer(format, self.markup, [END], reasoning, self.plain_tags))

    def start(self, grammar):
        """Fails where a worker would fall back on a looser grammar, or on none."""
        return self.compiler.start(type(grammar)(grammar.source, grammar.param), [])

    def refusal(self, grammar, text):
        """The text up to the first token that the masks forbid; None if they allow all of it, and then the end."""
        state, ids = self.start(grammar), [*self.tokenizer.encode(text).ids, END]
        for count, token in enumerate(ids, 1):
            if not state.bitmask()[token // 8] >> token % 8 & 1:
                return self.tokenizer.decode(ids[:count], skip_special_tokens=False)
            state.advance(token)
        return None

    def accepts(self, grammar, text):
        return self.refusal(grammar, text) is None

    def sample(self, grammar, rng, favoured="", most_tokens=400):
        """A random answer that the masks allow; None if it does not end. Tokens of `favoured` are the likeliest."""
        state, ids, weights = self.start(grammar), [], np.ones(self.size)
        weights[[END, *self.tokenizer.encode(favoured).ids]] = 60
        while len(ids) < most_tokens:
            allowed = np.unpackbits(np.frombuffer(state.bitmask(), np.uint8), count=self.size, bitorder="little")
            [token] = rng.choices(range(self.size), allowed * weights)
            if token == END:
                return self.tokenizer.decode(ids, skip_special_tokens=False)
            ids.append(token)
            state.advance(token)
        return None
