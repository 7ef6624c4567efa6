"""Ending a child process with its parent, even when the parent is killed and cannot say so."""

import os
import signal
import threading

LIFELINE = "_DRAFTMESH_LIFELINE"
"""A parent sets this variable if it holds the child's standard input open, which then ends when the parent dies."""


def follow_parent() -> None:
    def stop_at_end_of_input() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    if os.environ.pop(LIFELINE, None):
        threading.Thread(target=stop_at_end_of_input, name="lifeline", daemon=True).start()
