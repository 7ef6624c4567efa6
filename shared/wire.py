"""Messages between the gateway and workers, in msgpack.

`POST /generate` takes a `GenerateRequest`. The worker refuses it with an error envelope, or answers 200 and streams
frames: a `Step` for every step that yields tokens, the last of them with a `finish_reason`, or else a `Failure`.
Closing the connection ends the work. `GET /info` gives the `WorkerInfo` that is also the worker's heartbeat. Both need
the mesh's secret.

The worker of an embedding or reranking model has `POST /embed` in place of `/generate`. It takes an `EmbedRequest`, and
answers with an error envelope or one `EmbedResponse`.

Unknown fields are ignored, so that releases can run side by side. When you add a field that an older worker must not
ignore, increase `PROTOCOL`, and set `min_protocol` in the requests that use the field.
"""

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec

from draftmesh.cython_ext.draft.source_names import PREDICTED, SOURCES
from draftmesh.shared.model_signature import ModelSignature
from draftmesh.shared.model_task import Task
from draftmesh.shared.priority import Priority

if TYPE_CHECKING:  # aiohttp is slow to import, and the Python API reads the names here without it.
    from aiohttp import StreamReader

MSGPACK = "application/vnd.msgpack"
PROTOCOL = 1

UNDRAFTED = -1
"""The source of a token that the model produced without a matching draft."""
_DRAFT_MODEL = SOURCES.index("draft_model")

MAX_TOP_LOGPROBS = 20
GREEDY_BELOW = 1e-5
"""Below this temperature, decoding is greedy."""

FinishReason = Literal["stop", "length"]


class ProcessorCall(msgspec.Struct, frozen=True):
    name: str
    args: dict[str, Any] = {}


class Sampling(msgspec.Struct, frozen=True, kw_only=True):
    """Sampling parameters, which mean the same as the API's fields of these names."""

    temperature: Annotated[float, msgspec.Meta(ge=0)] = 1.0
    top_n_sigma: float = 0.0
    top_k: Annotated[int, msgspec.Meta(ge=-1)] = 0
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    frequency_penalty: Annotated[float, msgspec.Meta(ge=-2, le=2)] = 0.0
    presence_penalty: Annotated[float, msgspec.Meta(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    logit_bias: dict[int, Annotated[float, msgspec.Meta(ge=-100, le=100)]] = {}
    logits_processors: list[ProcessorCall] = []


MAX_GRAMMAR_CHARS = 2 << 20


class Grammar(msgspec.Struct, frozen=True):
    source: str
    """The grammar, in the form that llguidance takes."""
    param: str
    """The request field to name in the error if the grammar cannot be enforced."""
    fallback: str | None = None
    """A looser grammar to use when `source` is too large or too costly."""
    optional: bool = False
    """Whether a backend that cannot enforce the grammar may ignore it, because the client was promised nothing."""


class GenerateRequest(msgspec.Struct, frozen=True, kw_only=True):
    min_protocol: int = 1
    prompt_ids: Annotated[list[int], msgspec.Meta(min_length=1)]
    output_ids: list[int] = []
    """Output that the client already has, when a request resumes on another worker. It counts toward `max_tokens`."""
    max_tokens: Annotated[int, msgspec.Meta(ge=0)]
    """With 0, the answer is one step without tokens."""
    min_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0
    stop_token_ids: list[int] = []
    logprobs: Annotated[int, msgspec.Meta(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    """How many of the likeliest tokens to report beside each token's own logprob; None reports nothing."""
    prompt_logprobs: bool = False
    """Whether to report logprobs for the prompt's tokens too."""
    grammar: Grammar | None = None
    seed: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] = 0
    sample_index: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0
    sampling: Sampling = Sampling()
    ignore_eos: bool = False
    speculation: bool = True
    prediction_ids: list[int] = []
    quoted_ids: list[int] = []
    """Parts of the prompt, tokenized as a tool call would write them. They are drafted from, like the prompt."""
    tenant: str = ""
    priority: Priority = 0
    group: str = ""
    """An id common to all choices of one API request, so that a worker gives them one turn between them."""
    corpora: list[str] | None = None
    """The names of the corpora to draft from, or None for all that the tenant may use."""
    scope: str = ""
    """Requests share cached prefixes and draft history only within one scope."""
    may_learn: bool = False
    """Whether a worker may keep the answer to train on. The gateway sets it for requests without a `cache_salt`."""
    known_sources: int = 8
    """How many of `SOURCES` the caller can name. The worker reports any later one as "draft_model"."""


class Logprobs(msgspec.Struct, frozen=True, array_like=True):
    """The logprobs at one position, computed from the raw logits. Values are at least -9999."""

    own: float
    top_ids: list[int]
    """The ids of the likeliest tokens, likeliest first. On a tie, the lower id comes first."""
    top: list[float]


class Step(msgspec.Struct, kw_only=True, tag=True, omit_defaults=True):
    tokens: list[int]
    """With `finish_reason` "stop", the last is an end or stop token: it counts as output but is not text."""
    sources: list[int]
    """For each token, the source that drafted it, or `UNDRAFTED`."""
    drafted: list[int] = []
    """The source of every draft node that this step verified, accepted or not."""
    corpora: dict[int, str] = {}
    """Maps the index in `tokens` of each token that a corpus drafted to the name of the longest-matching corpus."""
    logprobs: list[Logprobs] = []
    """The logprobs of each token, if the request asked for them."""
    prompt_logprobs: list[Logprobs] = []
    """Only in the first step, if the request asked: the logprobs of each prompt token but the first."""
    cached_tokens: int = 0
    """Only in the first step: the number of prompt tokens that the prefix cache held."""
    queued_s: float = 0.0
    """Only in the first step: how long the request waited to join the batch."""
    saved_s: dict[str, float] = {}
    """The worker's seconds that drafting saved in this step, net of its cost, by the name of the source."""
    finish_reason: FinishReason | None = None

    def limit_sources(self, known_sources: int) -> None:
        """Renames the sources that the caller cannot name, all of which are models."""
        for sources in self.sources, self.drafted:
            for place, source in enumerate(sources):
                if source & ~PREDICTED >= known_sources:
                    sources[place] = source & PREDICTED | _DRAFT_MODEL


class Failure(msgspec.Struct, frozen=True, tag=True):
    message: str
    status: int = 500
    param: str | None = None


Frame = Step | Failure


class EmbedRequest(msgspec.Struct, frozen=True, kw_only=True):
    min_protocol: int = 1
    inputs: Annotated[list[Annotated[list[int], msgspec.Meta(min_length=1)]], msgspec.Meta(min_length=1)]
    """The token ids of each input, special tokens included."""
    second_segments: list[Annotated[int, msgspec.Meta(ge=0)]] = []
    """For each input, the index from which its tokens have the type 1. If this is empty, all have the type 0."""
    tenant: str = ""
    priority: Priority = 0


class EmbedResponse(msgspec.Struct, frozen=True, kw_only=True):
    values: bytes
    """Little-endian float32 of the shape [inputs, `EncoderSpec.width`]: vectors before normalizing, or raw scores."""
    queued_s: float = 0.0
    """How long the request waited for its first pass."""


class WorkerInfo(msgspec.Struct, frozen=True, kw_only=True):
    url: str
    model_name: str
    task: Task = "generate"
    model_source: str = ""
    """What the worker's --model named, so that a gateway elsewhere can open the same tokenizer."""
    chat_template: str | None = None
    """The file of the worker's --chat-template, which a gateway that finds the model in the store must use too."""
    tokenizer_fingerprint: str
    fingerprint: str
    """Names the worker's model path, instruction set, dtype and `weights_id`, all of which affect its logits."""
    weights_id: str = ""
    max_model_len: int
    vocab_size: int
    page_size: int
    total_pages: int
    max_requests: int | None = None
    """The most requests that the worker takes, running and waiting together."""
    used_pages: int = 0
    running: int = 0
    waiting: int = 0
    background: int = 0
    """How many of the running and waiting requests are background work."""
    preemptions: int = 0
    corpus_versions: list[str] = []
    """Versions of the snapshots that the worker drafts from now."""
    shared_versions: list[str] = []
    """The versions of corpora and heads that the worker offers to every tenant."""
    corpus_ids: list[str] = []
    """The `CorpusKey.id` of each corpus that the worker holds."""
    signature: ModelSignature | None = None
    """The model's signature, against which a head is checked before it is published. None if it can have no head."""
    head_versions: list[str] = []
    """Versions of the heads that the worker holds, in memory or on disk. Shared ones are in `shared_versions` too."""
    head_deletions: list[str] | None = None
    """The generations whose deletions the worker has just carried out. None from a release without heads."""
    kv_events: str | None = None
    kv_replay: str | None = None
    """The ZeroMQ endpoints that publish (`kv_events`) and replay (`kv_replay`) the worker's KV events."""
    kv_keys: dict[str, bytes] = {}
    """Maps each of those endpoints that is private to the CURVE key needed to connect to it."""


_FRAME_DECODER: msgspec.msgpack.Decoder[Frame] = msgspec.msgpack.Decoder(Frame)


def encode_frame(frame: Frame) -> bytes:
    body = msgspec.msgpack.encode(frame)
    return len(body).to_bytes(4, "big") + body


async def read_frames(stream: "StreamReader") -> AsyncIterator[Frame]:
    """Yields frames up to the final one. A stream that ends before it raises `asyncio.IncompleteReadError`."""
    while True:
        size = int.from_bytes(await stream.readexactly(4), "big")
        frame = _FRAME_DECODER.decode(await stream.readexactly(size))
        yield frame
        if isinstance(frame, Failure) or frame.finish_reason:
            return
