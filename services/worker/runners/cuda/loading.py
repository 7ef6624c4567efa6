"""Putting a model on the device: the weights, then the KV cache in what is left, then the graphs."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import structlog
import torch

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.models.decoder import Decoder, head_layers
from draftmesh.services.worker.models.errors import FailedCheckError, UnsupportedModelError
from draftmesh.services.worker.models.families import read_config
from draftmesh.services.worker.runners.base import Runner
from draftmesh.services.worker.runners.cache_plan import plan_capacity
from draftmesh.services.worker.runners.cuda.kernels import CudaKernels
from draftmesh.services.worker.runners.cuda.runner import CudaRunner
from draftmesh.services.worker.runners.cuda.self_check import require_sound_kernels, rope_divisors
from draftmesh.services.worker.runners.cuda.stream import Stream
from draftmesh.services.worker.runners.cuda.support import require_supported
from draftmesh.services.worker.runners.gpus import is_quantized
from draftmesh.services.worker.runners.torch_device import spare_gb, usable_device
from draftmesh.services.worker.settings import CUDA_BATCH, EngineSettings
from draftmesh.services.worker.weights import open_weights
from draftmesh.services.worker.weights.base import WeightFiles
from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.base import ModelFiles

log = structlog.get_logger()


def load_cuda_model(
    files: ModelFiles, settings: EngineSettings, device_name: str, hidden_layers: Collection[int] = ()
) -> Runner:
    device = usable_device(device_name)
    if torch.cuda.get_device_capability(device) < (8, 0):
        name = torch.cuda.get_device_name(device)
        raise UnsupportedModelError(f"The CUDA kernels need compute capability 8.0, which the {name} lacks.")
    try:
        config = read_config(files.config)
        require_supported(config)
    except UnsupportedModelError as error:
        if is_quantized(files, settings):
            raise
        require_sound_kernels(str(files.path), str(device), None)
        log.info("using only the attention kernel, so results are exact only up to rounding", reason=str(error))
        from draftmesh.services.worker.runners.generic import load_generic_model

        try:
            return load_generic_model(files.path, settings, device_name, hidden_layers, kernel=True)
        except UnsupportedModelError as failure:
            raise FailedCheckError(str(failure)) from None
    require_sound_kernels(str(files.path), str(device), settings.quantized_type)
    layers = head_layers(config) if settings.takes_guesses else ()
    runner = build_model(config, open_weights(files), settings, device, torch.bfloat16, {*hidden_layers, *layers})
    runner.head_layers = layers
    return runner


def build_model(
    config: DecoderConfig,
    weight_files: WeightFiles,
    settings: EngineSettings,
    device: torch.device,
    dtype: torch.dtype,
    hidden_layers: Collection[int] = (),
) -> Runner:
    sizes, stream = settings.batch(CUDA_BATCH), Stream(device)
    with _fitting(f"The buffers for a batch do not fit on {device}; lower --max-batch-tokens."):
        kernels = CudaKernels(config, sizes.tokens, device, dtype, rope_divisors(config, weight_files))
    with _fitting(f"The weights do not fit on {device}; lower --max-batch-tokens or choose a smaller --model."):
        network = Decoder(config, weight_files, kernels, settings.quantized_type, hidden_layers=hidden_layers)
    capacity = plan_capacity(settings, kernels.token_bytes, config.max_position_embeddings, spare_gb(device))
    size_gb = settings.kv_cache_gb
    setting = f"lower --kv-cache-gb from {size_gb:g}" if size_gb else "set a smaller size with --kv-cache-gb"
    with _fitting(f"The KV cache and the CUDA graphs do not fit on {device}; {setting}."):
        return CudaRunner(network, kernels, stream, capacity, sizes)


@contextmanager
def _fitting(message: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # torch's allocator, the driver and Triton each raise their own kind.
        if "out of memory" not in str(error):
            raise
        raise DraftmeshError(message) from None
