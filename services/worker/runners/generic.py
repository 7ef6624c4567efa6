"""The generic path: transformers' own model classes on any torch device, with our attention and KV cache."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.quantizers.auto import get_hf_quantizer

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.models.decoder import check_hidden_layers
from draftmesh.services.worker.models.errors import UnsupportedModelError
from draftmesh.services.worker.runners.base import Runner, SamplingOf, sample_on_host
from draftmesh.services.worker.runners.batch import PAGE_SIZE, Batch, Floats
from draftmesh.services.worker.runners.cache_plan import Capacity, plan_capacity
from draftmesh.services.worker.runners.cuda.stream import Stream
from draftmesh.services.worker.runners.output import StepOutput
from draftmesh.services.worker.runners.torch_attention import PagedStep, paged_attention, to_indices
from draftmesh.services.worker.runners.torch_device import first_line, spare_gb, usable_device
from draftmesh.services.worker.runners.windows import note_windows, windowed
from draftmesh.services.worker.settings import CPU_BATCH, GENERIC_GPU_BATCH, BatchSizes, EngineSettings
from draftmesh.services.worker.weights.base import refuse_left_over

_ATTENTION, _KERNEL_ATTENTION = "draftmesh", "draftmesh-triton"
transformers.AttentionInterface.register(_ATTENTION, windowed(paged_attention))


class GenericRunner(Runner):
    """Runs a transformers model. `new_step` makes what our attention function needs to know about a batch."""

    def __init__(
        self,
        network: Any,
        new_step: Callable[[Batch], object],
        hidden_layers: Collection[int],
        *,
        capacity: Capacity,
        vocab_size: int,
        fingerprint: str,
        default_batch: BatchSizes,
    ) -> None:
        super().__init__(capacity=capacity, vocab_size=vocab_size, fingerprint=fingerprint, default_batch=default_batch)
        self._network, self._new_step, self._hidden_layers = network, new_step, hidden_layers
        self._stream = Stream(network.device)

    @torch.inference_mode()
    def run(self, batch: Batch, sampling_of: SamplingOf = sample_on_host, /) -> StepOutput:
        device = self._stream.device
        with self._stream.current():
            result = self._network(
                input_ids=to_indices(batch.tokens, device)[None],
                position_ids=to_indices(batch.positions, device)[None],
                logits_to_keep=to_indices(batch.output_rows, device),
                output_hidden_states=bool(self._hidden_layers),
                use_cache=False,
                step=self._new_step(batch),
            )
        hidden: dict[int, Tensor] = {layer: result.hidden_states[layer][0] for layer in self._hidden_layers}

        def read_hidden(layer: int, rows: Sequence[int]) -> Floats:
            return hidden[layer][list(rows)].float().cpu().numpy()

        return StepOutput.of_logits(batch, result.logits[0].float().cpu().numpy(), read_hidden)

    def use_threads(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def check_device(self) -> None:
        self._stream.check()


def load_generic_model(
    folder: Path,
    settings: EngineSettings,
    device_name: str,
    hidden_layers: Collection[int] = (),
    *,
    kernel: bool = False,
) -> Runner:
    """Loads the model with transformers. With `kernel`, attention runs on the Triton kernel and not in plain torch."""
    require_generic_support(folder)
    with _refusing_on_failure(folder):
        return _load(folder, settings, device_name, hidden_layers, kernel)


def require_generic_support(folder: Path) -> None:
    """Refuses, from config.json alone, a model that transformers lacks or that our attention would get wrong."""
    with _refusing_on_failure(folder):
        whole = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        classes: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if type(whole) not in classes:
            raise UnsupportedModelError(f"transformers has no causal language model of the type {whole.model_type!r}.")
        config = whole.get_text_config()
        if not classes[type(whole)]._supports_attention_backend:
            raise UnsupportedModelError(
                f"transformers cannot give {config.model_type} models another attention function."
            )
        if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
            raise UnsupportedModelError(f"Layers of the type {', '.join(sorted(others))} cannot verify a draft tree.")
        if getattr(config, "num_kv_shared_layers", 0):
            raise UnsupportedModelError("The generic path has no layers that read another layer's keys and values.")
        if not getattr(config, "is_causal", True):
            raise UnsupportedModelError(
                "This model attends in both directions (is_causal), so it cannot generate in steps."
            )
        # This raises if the weights are quantized in a way whose library is not installed.
        get_hf_quantizer(whole, None, device_map=None, weights_only=True, user_agent={})  # type: ignore[no-untyped-call]


@contextmanager
def _refusing_on_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except DraftmeshError:
        raise
    except Exception as error:  # A model class that our attention or cache does not fit can fail in any way.
        cause = f"{type(error).__name__}: {first_line(error).rstrip('.')}"
        raise UnsupportedModelError(f"The generic path cannot run the model in {folder} ({cause}).") from None


def _load(
    folder: Path, settings: EngineSettings, device_name: str, hidden_layers: Collection[int], kernel: bool
) -> Runner:
    device = usable_device(device_name)
    torch.set_num_threads(settings.thread_count)
    network = _load_network(folder, device)
    config = network.config.get_text_config()
    length_limit = _length_limit(config)
    if hidden_layers:
        check_hidden_layers(hidden_layers, config.num_hidden_layers)

    # One eager pass over each path of a small tree shows the cache's shapes, and gives the self-check its reference.
    trunk, nodes, parents, paths = [1, 2, 3], [4, 5, 6], [-1, -1, 1], ([4], [5], [5, 6])
    with torch.inference_mode():
        eager = [network(torch.tensor([trunk + path], device=device), use_cache=True) for path in paths]
        references = [torch.stack([output.logits[0, -1] for output in eager]).float().cpu()]
        if network.dtype != torch.float32 and network._supports_sdpa:
            # Eager attention rounds its scores to the model's type, which ruins the large ones of Qwen2.
            network.set_attn_implementation("sdpa")
            rows = [network(torch.tensor([trunk + path], device=device)).logits[0, -1] for path in paths]
            references.append(torch.stack(rows).float().cpu())
    samples = [(layer.keys[0, :, 0], layer.values[0, :, 0]) for layer in eager[0].past_key_values.layers]
    token_bytes = sum(sample.nbytes for pair in samples for sample in pair)
    # Logits and attention scores exist in the model's type and in two float32 copies at once.
    sizes = settings.batch(CPU_BATCH if device.type == "cpu" else GENERIC_GPU_BATCH)
    column_bytes = 10 * sizes.tokens
    if spare := spare_gb(device, column_bytes * config.vocab_size):
        # Attention scores grow with the longest request, which ends at the length limit or when the cache is full.
        key_bytes, longest = column_bytes * config.num_attention_heads, settings.max_model_len or length_limit
        spare = max(spare - key_bytes * longest / 2**30, spare * token_bytes / (token_bytes + key_bytes))
    capacity = plan_capacity(settings, token_bytes, length_limit, spare)
    try:
        slots = capacity.pages * PAGE_SIZE
        cache = [(key.new_empty(slots, *key.shape), value.new_empty(slots, *value.shape)) for key, value in samples]
    except RuntimeError:
        raise DraftmeshError(f"The KV cache does not fit on {device}; lower --kv-cache-gb.") from None
    new_step = _kernel_steps(config.num_attention_heads, cache) if kernel else partial(PagedStep, cache=cache)
    note_windows(network)
    network.set_attn_implementation(_KERNEL_ATTENTION if kernel else _ATTENTION)
    dtype = str(network.dtype).removeprefix("torch.")
    runner = GenericRunner(
        network,
        new_step,
        hidden_layers,
        capacity=capacity,
        vocab_size=references[0].shape[1],
        fingerprint=f"{'generic-triton' if kernel else 'generic'}/{device.type}/{dtype}",
        default_batch=sizes,
    )

    check = Batch(1)
    check.add([0], 0, trunk, nodes, parents, outputs=len(nodes))
    found = torch.from_numpy(runner.run(check).logits)
    tolerance = 1e-3 if network.dtype == torch.float32 else 0.15
    if not any((found - expected).abs().max() <= tolerance * expected.abs().max() for expected in references):
        raise UnsupportedModelError(
            f"{config.model_type} models give wrong results on a draft tree, so they are not served."
        )
    return runner


def _kernel_steps(heads: int, cache: list[tuple[Tensor, Tensor]]) -> Callable[[Batch], object]:
    from draftmesh.services.worker.runners.cuda.generic_attention import KernelStep, kernel_attention, kernel_group

    if (group := kernel_group(heads, cache)) is None:
        raise UnsupportedModelError("The CUDA kernels cannot run this model's attention.")
    transformers.AttentionInterface.register(_KERNEL_ATTENTION, windowed(kernel_attention))
    return partial(KernelStep, cache=cache, group=group)


def _load_network(folder: Path, device: torch.device) -> Any:
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.float32 if device.type == "cpu" else "auto",
            attn_implementation="eager",
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        network, report = loaded
        if missing := report["missing_keys"]:  # transformers would fill missing weights with random numbers.
            raise DraftmeshError(f"The model's weights lack {min(missing)}.")
        refuse_left_over(report["unexpected_keys"])
        return network.to(device).eval()
    except torch.OutOfMemoryError:
        raise DraftmeshError(f"The weights do not fit on {device}; choose another --device or --model.") from None
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise UnsupportedModelError(f"Cannot load the model in {folder}: {first_line(error)}") from None


def _length_limit(config: Any) -> int:
    """Returns the longest context that the generic path serves correctly."""
    limit: int = getattr(config, "max_position_embeddings", 2048)
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in (parameters, *(value for value in parameters.values() if isinstance(value, dict))):
        # Past its original length, longrope picks frequencies by the batch's longest request. Dynamic RoPE does so
        # only past `max_position_embeddings`.
        if rope.get("rope_type") == "longrope":
            limit = min(limit, rope["original_max_position_embeddings"])
    return limit
