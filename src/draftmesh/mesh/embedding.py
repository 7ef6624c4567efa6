"""Helpers for a program that runs a private mesh, as `batch`, `chat` and the benchmarks do."""

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

from draftmesh.mesh.mesh import Mesh
from draftmesh.services.ingest.publishing import scratch_folder
from draftmesh.shared.model_files.identity import CHECKSUMS_FOLDER
from draftmesh.shared.store.files import private_folder


@contextmanager
def private_data_dir(data_path: Path) -> Iterator[str]:
    """A temporary data folder with an empty store, which keeps a mesh apart from any that `up` runs.

    It shares the remembered checksums of `data_path`, so that a model's weights are not hashed at every run.
    """
    with scratch_folder(data_path) as folder:
        with suppress(OSError):  # Without the link, a start only takes longer.
            (folder / CHECKSUMS_FOLDER).symlink_to(private_folder(data_path.absolute() / CHECKSUMS_FOLDER))
        yield str(folder)


@contextmanager
def in_background(mesh: Mesh) -> Iterator[Mesh]:
    """Runs the mesh on an event loop in its own thread, so that the caller may block, and handle Ctrl-C itself."""
    loop, started = asyncio.new_event_loop(), Future[None]()

    async def serve() -> None:
        try:
            async with mesh:
                started.set_result(None)
                await asyncio.Event().wait()
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    def run() -> None:
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(serving)

    serving, thread = loop.create_task(serve()), threading.Thread(target=run, name="mesh", daemon=True)
    thread.start()
    try:
        started.result()
        yield mesh
    finally:
        loop.call_soon_threadsafe(serving.cancel)
        thread.join()
        loop.close()
