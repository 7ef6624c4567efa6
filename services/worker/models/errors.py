from draftmesh.errors import DraftmeshError


class UnsupportedModelError(DraftmeshError):
    """One runner cannot run this model, so the next should be tried."""


class FailedCheckError(UnsupportedModelError):
    """The worker goes on without the CUDA kernels, even if it was told to use them."""
