from draftmesh.errors import DraftmeshError


class UnsupportedModelError(DraftmeshError):
    """One runner cannot run this model, so the next should be tried."""


class FailedCheckError(UnsupportedModelError):
    """The CUDA kernels failed their self-check. The worker goes on without them, even if it was told to use them."""
