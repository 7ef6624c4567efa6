"""Messages between the gateway and workers, in msgpack.

`POST /generate` takes a `GenerateRequest`. The worker refuses it with an error envelope, or answers 200 and streams
frames: a `Step` for every step that yields tokens, the last of them with a `finish_reason`, or else a `Failure`.
Closing the connection ends the work. `GET /info` gives the `WorkerInfo` that is also the worker's heartbeat. Both need
the mesh's secret.

Unknown fields are ignored, so that releases can run side by side. A field that an older worker must not ignore raises
`PROTOCOL`, and the requests that use it say so in `min_protocol`.
"""

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec

if TYPE_CHECKING:  # aiohttp is slow to import, and the Python API reads the names here without it.
    from aiohttp import StreamReader

MSGPACK = "application/vnd.msgpack"
PROTOCOL = 1

UNDRAFTED = -1
"""The source of a token that the model produced without a matching draft."""

MAX_TOP_LOGPROBS = 20
GREEDY_BELOW = 1e-5
"""The least temperature that samples."""

FinishReason = Literal["stop", "length"]


class ProcessorCall(msgspec.Struct, frozen=True):
    name: str
    args: dict[str, Any] = {}


class Sampling(msgspec.Struct, frozen=True, kw_only=True):
    """The API's fields of the same names."""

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
    """As llguidance takes it."""
    param: str
    """The request field to name if it cannot be enforced."""
    fallback: str | None = None
    """A looser source, for when `source` is too large or too costly."""
    optional: bool = False
    """Nothing was promised, so a back end that cannot enforce it may do without."""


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
    """Report the prompt's too."""
    grammar: Grammar | None = None
    seed: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] = 0
    sample_index: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0
    sampling: Sampling = Sampling()
    ignore_eos: bool = False
    speculation: bool = True
    prediction_ids: list[int] = []
    quoted_ids: list[int] = []
    """Parts of the prompt as a tool call would spell them. They are drafted from, like the prompt."""
    tenant: str = ""
    group: str = ""
    """The same for all choices of one API request, which share their turn at a worker."""
    corpora: list[str] | None = None
    """Names to draft from; None for all that the tenant may use."""
    scope: str = ""
    """Requests share cached prefixes and draft history only within one scope."""


class Logprobs(msgspec.Struct, frozen=True, array_like=True):
    """Of one position, from the raw logits. Values are at least -9999."""

    own: float
    top_ids: list[int]
    """Likeliest first, and the lower id on a tie."""
    top: list[float]


class Step(msgspec.Struct, kw_only=True, tag=True, omit_defaults=True):
    tokens: list[int]
    """With `finish_reason` "stop", the last is an end or stop token: it counts as output but is not text."""
    sources: list[int]
    """For each token, the source that drafted it, or `UNDRAFTED`."""
    drafted: list[int] = []
    """The source of every node that this step verified, kept or not."""
    corpora: dict[int, str] = {}
    """By their places in `tokens`, for those that a corpus drafted: the name of the one that matches longest."""
    logprobs: list[Logprobs] = []
    """For each token, if asked for."""
    prompt_logprobs: list[Logprobs] = []
    """On the first step, if asked for: for each prompt token but the first."""
    cached_tokens: int = 0
    """On the first step: prompt tokens that the prefix cache held."""
    queued_s: float = 0.0
    """On the first step: how long the request waited to join the batch."""
    finish_reason: FinishReason | None = None


class Failure(msgspec.Struct, frozen=True, tag=True):
    message: str
    status: int = 500
    param: str | None = None


Frame = Step | Failure


class WorkerInfo(msgspec.Struct, frozen=True, kw_only=True):
    url: str
    model_name: str
    tokenizer_fingerprint: str
    fingerprint: str
    """Model path, instruction set, dtype and `weights_id`. Workers with equal fingerprints compute equal bits."""
    weights_id: str = ""
    max_model_len: int
    vocab_size: int
    page_size: int
    total_pages: int
    max_requests: int | None = None
    """Running and waiting."""
    used_pages: int = 0
    running: int = 0
    waiting: int = 0
    preemptions: int = 0
    corpus_versions: list[str] = []
    """Versions of the snapshots that the worker drafts from now."""
    shared_versions: list[str] = []
    """Those of them that it offers to every tenant."""
    corpus_ids: list[str] = []
    """The `CorpusKey.id` of each."""
    kv_events: str | None = None
    kv_replay: str | None = None
    """The ZeroMQ endpoints that publish and replay its KV events."""
    kv_keys: dict[str, bytes] = {}
    """For those of the two that are private, the CURVE key without which nobody can connect."""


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
