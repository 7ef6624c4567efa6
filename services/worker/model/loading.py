"""Choosing the model path."""

from pathlib import Path

import structlog

from draftmesh.services.worker.model.base import Model, UnsupportedModelError
from draftmesh.services.worker.model.cpu import load_cpu_model
from draftmesh.services.worker.settings import EngineSettings

log = structlog.get_logger()


def load_model(folder: Path, settings: EngineSettings) -> Model:
    if settings.implementation != "generic":
        try:
            if settings.device != "cpu":
                raise UnsupportedModelError(f"The fast path has no kernels for the device {settings.device!r}.")
            return load_cpu_model(folder, settings)
        except UnsupportedModelError as error:
            if settings.implementation == "fast":
                raise
            log.info("using the generic model path, which is exact only up to rounding", reason=str(error))
    # torch and transformers take seconds to import and hundreds of megabytes. The CPU kernels need neither.
    from draftmesh.services.worker.model.generic import load_generic_model

    return load_generic_model(folder, settings)
