"""A model in Ollama's store: its GGUF, and the other layers, which its Modelfile made.

Each layer and parameter is honoured, refused, or listed here with the reason why it cannot change an answer.
"""

import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NoReturn

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files.generation import SamplingDefaults
from draftmesh.shared.model_files.gguf_files import GgufFiles
from draftmesh.shared.model_files.gguf_vocabulary import TokenType
from draftmesh.shared.model_files.go_template import is_for_chat, plain_chat_words, words_of
from draftmesh.shared.model_files.ollama_store import Manifest
from draftmesh.shared.model_files.preset import Preset, PresetMessage
from draftmesh.shared.model_task import EncoderSpec

_HONOURED_LAYERS = frozenset({"model", "params", "system", "messages", "template", "prompt"})
# A projector serves only images, which are refused. A draft model changes only speed, and Ollama ignores "embed".
_HARMLESS_LAYERS = frozenset({"license", "projector", "draft", "embed"})
_HARMLESS_PARAMETERS = frozenset(
    {
        # This says which tokens survive when Ollama cuts the middle out of a prompt, which never happens here.
        "num_keep",
        # These tune Ollama's own runner.
        *("num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap", "draft_num_predict"),
        # Ollama has dropped these, and ignores them in the models that still have them.
        *("penalize_newline", "low_vram", "f16_kv", "logits_all", "vocab_only", "use_mlock", "numa", "num_gqa"),
        *("mirostat", "mirostat_tau", "mirostat_eta", "tfs_z", "rope_frequency_base", "rope_frequency_scale"),
    }
)
_ROLES = frozenset({"system", "user", "assistant"})  # Jinja templates often print these from the messages.
_TAG = re.compile(r"<[^<>\s]+>")
_DATE_LINE = re.compile(r"\b(?:Today(?:'s)?|Current|Cutting Knowledge|Knowledge Cutoff) date: [^\n<.]*", re.IGNORECASE)
_GIVE_JINJA = "Give --chat-template a Jinja file, such as the chat_template.jinja of the model's makers"
_Penalty = Annotated[float, msgspec.Meta(ge=-2, le=2)]


class _Config(msgspec.Struct):
    model_format: str = ""
    renderer: str = ""
    """The name of a chat template that is compiled into Ollama."""
    remote_host: str = ""


class _Parameters(SamplingDefaults):
    repetition_penalty: Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)] | None = msgspec.field(
        default=None, name="repeat_penalty"
    )
    repeat_last_n: int = 64
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    typical_p: float = 1.0
    stop: tuple[str, ...] = ()
    num_predict: int = -1
    seed: int = -1
    num_ctx: int = 0
    """This limits only an encoder's inputs. A chat has the context that the memory budget gives it."""

    @property
    def penalties(self) -> dict[str, float]:
        """The penalties that have an effect, under the API's names."""
        given = {
            "repetition_penalty": None if self.repetition_penalty == 1 else self.repetition_penalty,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
        }
        return {name: value for name, value in given.items() if value and self.repeat_last_n}


class OllamaFiles(GgufFiles):
    """Its `path` is the manifest's, so that a service that is given the path finds every layer."""

    def __init__(self, path: Path) -> None:
        self._manifest = manifest = Manifest(path)
        self._config = manifest.json(manifest.config, _Config)
        if host := self._config.remote_host:
            raise DraftmeshError(f"{manifest.name} runs at {host}, and its weights are not on this machine.")
        models = manifest.of_kind("model")
        if len(models) != 1 or self._config.model_format not in ("", "gguf"):
            raise DraftmeshError(
                f"{manifest.name} is not stored as one GGUF file, and no other form in Ollama's store is supported; "
                "give --model its Hugging Face id."
            )
        self._blob = manifest.blob(models[0])
        super().__init__(self._blob)
        self.path = path
        if manifest.of_kind("adapter"):
            self._refuse("has a LoRA adapter", "Merge the adapter into the weights")
        for kind in sorted({layer.kind for layer in manifest.layers} - _HONOURED_LAYERS - _HARMLESS_LAYERS):
            self._refuse(f"has a layer of the kind {kind!r:.100}", "Create the model without it")
        self._parameters = self._read_parameters()

    @cached_property
    def end_token_ids(self) -> frozenset[int]:
        return super().end_token_ids | frozenset(self._stop_tokens.values())

    @property
    def sampling_defaults(self) -> dict[str, float]:
        defaults = super().sampling_defaults | self._parameters.given()
        defaults.pop("repetition_penalty", None)  # In Ollama, only the Modelfile sets a penalty.
        return defaults | self._parameters.penalties

    @cached_property
    def encoder(self) -> EncoderSpec:
        """A GGUF cannot say that the model was trained on shorter inputs, so a Modelfile such as all-minilm's does."""
        spec, stated = super().encoder, self._parameters.num_ctx
        return replace(spec, max_length=stated) if 0 < stated < spec.max_length else spec

    @cached_property
    def preset(self) -> Preset:
        given, messages = self._parameters, self._manifest.of_kind("messages")
        return Preset(
            system=self._text("system") or "",
            messages=self._manifest.json(messages[-1], tuple[PresetMessage, ...]) if messages else (),
            stops=tuple(stop for stop in given.stop if stop and stop not in self._stop_tokens),
            max_tokens=given.num_predict if given.num_predict > 0 else None,
            seed=given.seed if given.seed >= 0 else None,
            penalties=given.penalties,
            penalty_window=given.repeat_last_n if given.repeat_last_n > 0 else None,
        )

    def check_plain_chat(self, prompt: str) -> None:
        """Refuses words that only the Jinja template has, such as a default system message.

        Dates are let through: the makers of Llama 3 and Granite state them, and Ollama's ports leave them out.
        """
        go = self._text("template", "prompt")
        if go is None or self._config.renderer or self.given_chat_template is not None:
            return
        if words := _words_beyond(words_of(_TAG.sub(" ", _DATE_LINE.sub(" ", prompt))), go):
            cause = f"has a GGUF whose Jinja template adds words that its Go template lacks ({words})"
            self._refuse(cause, "Give --chat-template a Jinja file without them")

    def _own_chat_template(self, name: str) -> str | None:
        """Ollama renders chats with a Go template or a renderer, either of which is usually a port of the GGUF's Jinja.

        The Jinja template stands in for them, unless the Go template visibly says something else.
        """
        jinja, go = super()._own_chat_template("default"), self._text("template", "prompt")
        if renderer := self._config.renderer:
            if not jinja:
                self._refuse(f"has no chat template but Ollama's built-in renderer {renderer!r:.100}", _GIVE_JINJA)
        elif go is not None:
            if not is_for_chat(go):
                return None
            if not jinja:
                self._refuse("has only a Go template", _GIVE_JINJA)
            if words := _words_beyond(plain_chat_words(go), jinja, *self.named_tokens.values()):
                cause = f"has a Go template with words that its GGUF's Jinja template lacks ({words})"
                self._refuse(cause, _GIVE_JINJA)
        return super()._own_chat_template(name)

    @cached_property
    def _stop_tokens(self) -> dict[str, int]:
        """The stop strings that are control tokens. These never appear in an answer's text, so their ids must stop."""
        if not self._parameters.stop:
            return {}
        vocabulary = self._builder.vocabulary
        ids = {stop: vocabulary.ids[stop] for stop in self._parameters.stop if stop in vocabulary.ids}
        return {stop: i for stop, i in ids.items() if vocabulary.types[i] == TokenType.CONTROL}

    def _read_parameters(self) -> _Parameters:
        fields: dict[str, Any] = {}
        for layer in self._manifest.of_kind("params"):
            fields |= self._manifest.json(layer, dict[str, Any])
        try:
            given = msgspec.convert(fields, _Parameters)
        except msgspec.ValidationError as error:
            raise DraftmeshError(f"{self._manifest.name} has an invalid PARAMETER: {error}.") from None
        refused = fields.keys() - _Parameters.__struct_encode_fields__ - _HARMLESS_PARAMETERS
        if given.typical_p != 1:
            refused.add("typical_p")
        for name in sorted(refused):
            self._refuse(f"sets PARAMETER {name:.100} to {fields[name]!r:.100}", "Create the model without it")
        return given

    def _text(self, *kinds: str) -> str | None:
        layers = self._manifest.of_kind(*kinds)
        return self._manifest.text(layers[-1]) if layers else None

    def _refuse(self, cause: str, advice: str) -> NoReturn:
        raise DraftmeshError(
            f"{self._manifest.name} {cause}, which is not supported, so its answers would differ from Ollama's. "
            f"{advice}, or serve the weights without their Modelfile: --model {self._blob}"
        )


def _words_beyond(words: list[str], *sources: str) -> str:
    """Lists the first few of `words` that none of `sources` has. A source may spell a line end as an escape."""
    known = _ROLES.union(*(words_of(source + " " + source.replace("\\n", " ")) for source in sources))
    return ", ".join([repr(word) for word in dict.fromkeys(words) if word not in known][:6])
