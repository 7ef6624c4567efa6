from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple

import msgspec
from cyclopts import Parameter

from draftmesh.errors import DraftmeshError
from draftmesh.shared.cores import usable_cores
from draftmesh.shared.prefix_folder import DiskCacheSettings
from draftmesh.shared.settings import DraftSettings, ListenSettings, ModelSettings, Port, Positive, ServiceStoreSettings


class BatchSizes(NamedTuple):
    tokens: int
    sequences: int


CPU_BATCH = BatchSizes(384, 128)
# The generic path keeps an attention score for every pair of a row and a key, so its batches are smaller.
GENERIC_GPU_BATCH = BatchSizes(512, 128)
CUDA_BATCH = BatchSizes(2048, 256)
PROPOSER_ROWS = 384
"""The most rows in one forward pass of a draft model or an MTP head."""
PROPOSER_SLOTS = 32
"""The most requests that have a slot in a proposer's KV cache."""
PROPOSER_SLOT_TOKENS = 1024
"""The tokens in a slot. When it is full, the proposer restarts from the end of the text."""
_PROPOSER_CACHE_GB = 1.0

ExamplesGb = Annotated[float, msgspec.Meta(gt=0, le=1e6)]


@dataclass(frozen=True, kw_only=True)
class EngineSettings(DraftSettings):
    device: str | None = None
    """A torch device, such as cpu or cuda:1; by default cuda where there is one, otherwise cpu."""
    implementation: Literal["auto", "fast", "generic"] = "auto"
    """Our own kernels (fast) or transformers' classes (generic); auto takes fast on a CPU, generic on a GPU."""
    quantize: Literal["q8_0", "q4_0"] | None = None
    """Round safetensors weights to this type as they are loaded. It is faster, and changes the output."""
    draft_model: str | None = None
    """A smaller model with the same token ids, an EAGLE-3 head or a Gemma 4 assistant, named like --model."""
    mtp: Annotated[bool, Parameter(negative="--no-mtp")] = True
    """Draft with the model's own MTP head where that pays, if it has one and there is no --draft-model."""
    train: bool = False
    """Keep the hidden states of answers on disk, and train each tenant's head from them in idle time."""
    train_after_tokens: Positive = 20_000
    """How many new tokens of a tenant's answers start a training, or a quarter of those kept if that is more."""
    examples_gb: ExamplesGb = 2.0
    """The most disk space for the examples of --train, over all tenants."""
    threads: Positive | None = None
    """Threads for the model; by default one for each physical performance core, within any CPU quota."""
    instruction_set: (
        Literal["avx512-vnni", "avx512", "avx-vnni", "avx2", "neon-i8mm", "neon-dotprod", "neon", "portable"] | None
    ) = None
    """Vector instructions of the CPU kernels; the best that the processor has by default."""
    max_model_len: Annotated[int, msgspec.Meta(ge=2)] | None = None
    """The most tokens of prompt plus output; by default the model's limit, or what the KV cache holds if less."""
    kv_cache_gb: Annotated[float, msgspec.Meta(gt=0, le=1e6)] | None = None
    """Size of the KV cache and recurrent states; by default what a GPU has free, or what --memory-gb leaves."""
    memory_gb: Annotated[float, msgspec.Meta(gt=0, le=1e6)] | None = None
    """Main memory for all weights and caches; by default 75% of the machine's, or 90% of a cgroup's limit."""
    planned_cache_gb: Annotated[Annotated[float, msgspec.Meta(gt=0, le=1e6)] | None, Parameter(show=False)] = None
    """The size of a cache in main memory, without --kv-cache-gb. Only `MemoryPlan.applied_to` sets it."""
    max_batch_tokens: Annotated[int, msgspec.Meta(ge=16, le=65536)] | None = None
    """The most tokens in one pass or prefill chunk; by default 384 on a CPU, 512 on a GPU, 2048 on the CUDA kernels."""
    max_running: Positive | None = None
    """The most requests that generate at once; by default 128, or 256 on the CUDA kernels."""
    max_waiting: Positive = 1024
    """The most requests that queue; further ones get a 429."""
    step_timeout_s: Annotated[float, msgspec.Meta(ge=2)] = 30.0
    """Exit if the engine makes no progress for this long, or for ten times as long within a forward pass."""
    allow_processor: tuple[str, ...] = ()
    """An installed logit processor that requests may name; repeat the flag for several."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.draft_model and not self.takes_guesses:
            raise DraftmeshError("--draft-model needs --policy blend, and --draft-tokens above 0.")
        if self.train and not self.takes_guesses:
            raise DraftmeshError("--train needs --policy blend, and --draft-tokens above 0.")

    @property
    def takes_guesses(self) -> bool:
        """Whether a draft model or an MTP head would be of use."""
        return self.policy == "blend" and self.draft_tokens > 0

    def batch(self, defaults: BatchSizes = CPU_BATCH) -> BatchSizes:
        return BatchSizes(self.max_batch_tokens or defaults.tokens, self.max_running or defaults.sequences)

    def for_proposer(self) -> "EngineSettings":
        """The settings with which a draft model or an MTP head is loaded."""
        return replace(
            self,
            max_batch_tokens=PROPOSER_ROWS,
            kv_cache_gb=_PROPOSER_CACHE_GB,
            max_model_len=None,
            draft_model=None,
            mtp=False,
            train=False,
        )

    @property
    def quantized_type(self) -> str | None:
        """The name that ggml has for the type of --quantize."""
        return self.quantize and self.quantize.upper()

    @property
    def thread_count(self) -> int:
        return self.threads or usable_cores()


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(ListenSettings, ModelSettings, ServiceStoreSettings, DiskCacheSettings, EngineSettings):
    port: Port = 8001
    """Port to listen on; 0 picks a free one."""
    kv_events_port: Port = 0
    """Port on --host that publishes KV events, with prompts' tokens, to all; 0 picks one for our kv-index alone."""
    kv_replay_port: Port = 0
    """Port on --host that replays KV events to all; 0 picks one for our kv-index alone."""
    private_kv_events: bool = False
    """Keep --kv-events-port and --kv-replay-port for our kv-index alone, even if they are named."""
    weights_id: str | None = None
    """Refuse to start unless the weights have this identity, which a worker logs when it has loaded them."""
    tokenizer_fingerprint: Annotated[str | None, Parameter(show=False)] = None
    """Refuse to start unless the tokenizer has this fingerprint. Only `up` sets it."""
