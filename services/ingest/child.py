"""Runs a build in a child process, so that its memory goes back to the system and a crash spares the service.

The child reads a `BuildJob` from a line of stdin and writes an `_Outcome` to stdout, both as JSON. It ends when stdin
does, so a service that is killed leaves no build running.
"""

import asyncio
import os
import sys
import threading
from asyncio.subprocess import PIPE

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.building import BuildJob, build_snapshot
from draftmesh.shared.store.base import Manifest


class _Outcome(msgspec.Struct, frozen=True, kw_only=True):
    manifest: Manifest | None = None
    warnings: list[str] = []
    message: str = ""
    status: int = 500


async def build_in_child(job: BuildJob) -> tuple[Manifest, list[str]]:
    """Returns the manifest and the build's warnings. Cancelling this call kills the child process."""
    child = await asyncio.create_subprocess_exec(sys.executable, "-P", "-m", __name__, stdin=PIPE, stdout=PIPE)
    assert child.stdin
    assert child.stdout
    try:
        child.stdin.write(msgspec.json.encode(job) + b"\n")
        output = await child.stdout.read()
        await child.wait()
    finally:
        child.stdin.close()
        if child.returncode is None:
            child.kill()
            await child.wait()
    if child.returncode:
        raise DraftmeshError(f"The build died with status {child.returncode}, perhaps for lack of memory.", status=500)
    outcome = msgspec.json.decode(output, type=_Outcome)
    if not outcome.manifest:
        raise DraftmeshError(outcome.message, status=outcome.status)
    return outcome.manifest, outcome.warnings


def _exit_with_the_service() -> None:
    os.read(0, 1)
    os._exit(1)


def _main() -> None:
    try:
        job = msgspec.json.decode(sys.stdin.buffer.readline(), type=BuildJob)
        threading.Thread(target=_exit_with_the_service, daemon=True).start()
        warnings: list[str] = []
        outcome = _Outcome(manifest=build_snapshot(job, warn=warnings.append), warnings=warnings)
    except DraftmeshError as error:
        outcome = _Outcome(message=str(error), status=error.status)
    except KeyboardInterrupt:  # Ctrl-C reaches the whole process group.
        outcome = _Outcome(message="The build was interrupted.", status=503)
    sys.stdout.buffer.write(msgspec.json.encode(outcome))


if __name__ == "__main__":
    _main()
