"""The `options` of a request. Each key is honoured, refused, or cannot change the output."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.fields import MAX_STOPS, RANDOM_SEED, ChatStop, Penalty, Share
from draftmesh.services.gateway.generation.request import Generation
from draftmesh.shared.model_files.preset import Preset
from draftmesh.shared.wire import ProcessorCall

DEFAULT_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
"""Ollama's defaults. They apply to what neither the request nor the model's files set."""
_DEFAULT_PENALTY_WINDOW = 64
_FILL_CONTEXT = -2
_ALL_TOKENS = 2**31
_SAMPLERS = "use `top_p`, `top_k` or `min_p`"
# Each refused option maps to the value at which it changes nothing, and to advice.
_REFUSED = {
    "typical_p": (1, _SAMPLERS),
    "tfs_z": (1, _SAMPLERS),
    "mirostat": (0, _SAMPLERS),
    "penalize_newline": (True, "the penalties treat a newline as any other token"),
    "vocab_only": (False, "use /tokenize"),
    "embedding_only": (False, "use /api/embed"),
}

# Clients whose settings are all floats, such as Home Assistant, send 8192.0.
Whole = Annotated[float, Meta(multiple_of=1, ge=-(2.0**63), le=2.0**63)]
Seed = (
    Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | Annotated[float, Meta(multiple_of=1, ge=-(2.0**53), le=2.0**53)]
)
Unused = Annotated[bool | float | None, Meta(description="Accepted, since it cannot change the output.")]


class OllamaOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An unknown key is refused."""

    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_k: Whole | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    seed: Seed | None = None
    stop: ChatStop | Annotated[list[ChatStop], Meta(max_length=MAX_STOPS)] | None = None
    num_predict: Annotated[Whole | None, Meta(description="A ceiling; 0 or less is none, and -2 fills num_ctx.")] = None
    max_tokens: Annotated[Whole | None, Meta(description="Stands for `num_predict`, as Open WebUI sends it.")] = None
    num_ctx: Annotated[Whole | None, Meta(description="The tokens to which a chat's history is cut.")] = None
    repeat_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repeat_last_n: Annotated[
        Whole | None, Meta(description="How many of the latest tokens the penalties see: by default 64; -1 is all.")
    ] = None
    draft_num_predict: Annotated[Whole | None, Meta(description="0 drafts nothing; the output is the same.")] = None

    typical_p: float | None = None
    tfs_z: float | None = None
    mirostat: float | None = None
    penalize_newline: bool | None = None
    vocab_only: bool | None = None
    embedding_only: bool | None = None

    # These tune samplers that are refused.
    mirostat_tau: Unused = None
    mirostat_eta: Unused = None
    # This says which tokens survive when a prompt is cut in the middle or the context shifts. Neither happens here.
    num_keep: Unused = None
    # These say how Ollama loads and runs a model, which the operator's flags decide here.
    num_batch: Unused = None
    num_thread: Unused = None
    num_gpu: Unused = None
    num_gqa: Unused = None
    main_gpu: Unused = None
    low_vram: Unused = None
    numa: Unused = None
    f16_kv: Unused = None
    logits_all: Unused = None
    use_mmap: Unused = None
    use_mlock: Unused = None

    @property
    def context_tokens(self) -> int | None:
        return _positive(self.num_ctx)

    @property
    def token_limit(self) -> int | None:
        return _positive(self.max_tokens if self.num_predict is None else self.num_predict)

    @property
    def fills_context(self) -> bool:
        return self.num_predict == _FILL_CONTEXT

    def refuse_unsupported(self) -> None:
        for name, (neutral, advice) in _REFUSED.items():
            if getattr(self, name) not in (None, neutral):
                message = f"`options.{name}` is not supported; {advice}."
                raise DraftmeshError(message, param="options", code="unsupported_parameter")

    def applied_to(self, generation: Generation, model_defaults: Mapping[str, float]) -> Generation:
        """An option wins over the request's field of the same meaning."""
        top_k = None if self.top_k is None else _positive(self.top_k) or 0
        own = {"temperature": self.temperature, "top_k": top_k, "top_p": self.top_p, "min_p": self.min_p}
        sampling: dict[str, Any] = {
            **{name: value for name, value in DEFAULT_SAMPLING.items() if name not in model_defaults},
            **generation.sampling,
            **{name: value for name, value in own.items() if value is not None},
        }
        seed = generation.seed if self.seed is None else int(self.seed)
        return replace(
            generation,
            sampling=self._with_penalties(sampling, model_defaults),
            seed=None if seed == RANDOM_SEED else seed,
            stops=list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ())),
            max_tokens=self.token_limit,
            speculation=generation.speculation and self.draft_num_predict != 0,
        )

    def overriding(self, preset: Preset, generation: Generation) -> Generation:
        """A Modelfile fills what a generation leaves open, so a request's "no limit" or "any seed" must be explicit."""
        if preset.max_tokens and self.num_predict is not None:
            generation = replace(generation, max_tokens=self.token_limit or _ALL_TOKENS)
        if preset.seed is not None and self.seed == RANDOM_SEED:
            generation = replace(generation, seed=secrets.randbits(63))
        return generation

    def _with_penalties(self, sampling: dict[str, Any], model_defaults: Mapping[str, float]) -> dict[str, Any]:
        """Ollama's penalties see a window of the latest tokens, the prompt's included, so a processor applies them."""
        window = _DEFAULT_PENALTY_WINDOW if self.repeat_last_n is None else int(self.repeat_last_n)
        counted = {"presence": self.presence_penalty, "frequency": self.frequency_penalty}
        args = {name: value for name, value in counted.items() if value}
        sampling = sampling | {f"{name}_penalty": 0.0 for name, value in counted.items() if value is not None}
        if self.repeat_penalty is not None or self.repeat_last_n is not None:
            repetition = self.repeat_penalty or {**model_defaults, **sampling}.get("repetition_penalty", 1.0)
            # Over all tokens, this is the sampler's own penalty, which a GPU or an external backend can apply.
            sampling["repetition_penalty"] = repetition if window < 0 else 1.0
            if window > 0 and repetition != 1:
                args["repetition"] = repetition
        if window and args:
            call = ProcessorCall(
                "recent_penalties", args | {"last_n": min(window, _ALL_TOKENS) if window > 0 else None}
            )
            sampling["logits_processors"] = [call, *sampling["logits_processors"]]
        return sampling


def _positive(number: float | None) -> int | None:
    return int(number) if number is not None and number > 0 else None
