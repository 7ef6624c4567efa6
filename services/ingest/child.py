"""A build in a process of its own, whose memory goes back to the system and whose death spares the service.

The child reads a `BuildJob` from stdin and writes an `_Outcome` to stdout, both as JSON.
"""

import asyncio
import sys
from asyncio.subprocess import PIPE

import msgspec

from draftmesh.services.ingest.building import BuildJob, build_snapshot
from draftmesh.shared.errors import DraftmeshError
from draftmesh.shared.store import Manifest


class _Outcome(msgspec.Struct, frozen=True, kw_only=True):
    manifest: Manifest | None = None
    message: str = ""
    status: int = 500


async def build_in_child(job: BuildJob) -> Manifest:
    """Cancelling this ends the child."""
    child = await asyncio.create_subprocess_exec(sys.executable, "-P", "-m", __name__, stdin=PIPE, stdout=PIPE)
    try:
        output, _ = await child.communicate(msgspec.json.encode(job))
    finally:
        if child.returncode is None:
            child.kill()
            await child.wait()
    if child.returncode:
        raise DraftmeshError(f"The build died with status {child.returncode}, perhaps for lack of memory.", status=500)
    outcome = msgspec.json.decode(output, type=_Outcome)
    if not outcome.manifest:
        raise DraftmeshError(outcome.message, status=outcome.status)
    return outcome.manifest


def _main() -> None:
    try:
        outcome = _Outcome(manifest=build_snapshot(msgspec.json.decode(sys.stdin.buffer.read(), type=BuildJob)))
    except DraftmeshError as error:
        outcome = _Outcome(message=str(error), status=error.status)
    except KeyboardInterrupt:  # Ctrl-C reaches the whole process group.
        outcome = _Outcome(message="The build was interrupted.", status=503)
    sys.stdout.buffer.write(msgspec.json.encode(outcome))


if __name__ == "__main__":
    _main()
