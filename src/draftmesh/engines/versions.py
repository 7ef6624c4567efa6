"""Refuses a release of vLLM or SGLang that the plug-in has not been tested with."""

import os

from draftmesh.errors import DraftmeshError


def require_tested(distribution: str, found: str, tested: str) -> None:
    """A release passes if its first two numbers are those of `tested`."""
    if found.split(".")[:2] != tested.split(".")[:2] and os.environ.get("DRAFTMESH_UNTESTED_ENGINE") != "1":
        raise DraftmeshError(
            f"draftmesh's plug-in was tested with {distribution} {tested}, and this is {found}. "
            "Install that release, or set DRAFTMESH_UNTESTED_ENGINE=1 to try this one."
        )
