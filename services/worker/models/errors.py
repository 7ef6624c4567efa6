from draftmesh.errors import DraftmeshError


class UnsupportedModelError(DraftmeshError):
    """One runner cannot run this model, so the next should be tried."""
