"""The mesh's terminal output: its progress, and the readable part of its services' JSON logs."""

import sys
import time
from contextlib import suppress
from typing import Any, Literal

import msgspec

from draftmesh.shared.tally import Tally

LogFormat = Literal["text", "json", "warnings"]

_NEWS = ("using ", "corpus published", "corpus deleted", "head train", "head not trained", "keys reloaded")
_BOOKKEEPING = {"event", "level", "timestamp", "request_id", "exception", "version"}


class MeshConsole:
    def __init__(self, log_format: LogFormat) -> None:
        self._format = log_format
        self._total = Tally()
        self.names_models = False
        """Whether a request's line names its model, as it does when there are several."""
        self.expected_events: set[str] = set()
        """Warnings that the mesh causes on purpose, and hides."""
        self.expected_down: set[str] = set()
        """The addresses of services that are starting or were stopped on purpose. Warnings about them are hidden."""

    def announce(self, sentence: str) -> None:
        """Says what the mesh is doing, if the log format is text."""
        if self._format == "text":
            self._print(sentence)

    def warn(self, sentence: str) -> None:
        _write(sentence)

    def show(self, command: str, line: bytes) -> None:
        """Prints a line of a service's standard error, if the log format includes it."""
        try:
            entry = msgspec.json.decode(line, type=dict[str, Any])
        except (msgspec.DecodeError, UnicodeDecodeError):
            entry = {}
        if self._format == "json" or "event" not in entry:
            _write(line.decode(errors="replace").rstrip("\n"))
        elif entry.get("url", entry.get("endpoint")) in self.expected_down or entry["event"] in self.expected_events:
            return
        elif entry["event"] == "request":
            if command == "gateway" and self._format == "text":
                self._show_request(entry)
        elif entry["level"] != "info" or (self._format == "text" and entry["event"].startswith(_NEWS)):
            details = ", ".join(f"{key}: {value}" for key, value in entry.items() if key not in _BOOKKEEPING)
            self._print(f"{command}: {entry['event']}" + f" ({details})" * bool(details), entry.get("exception", ""))
        elif entry["event"] == "draining" and entry["requests"] and command == "gateway":
            self._print(f"Waiting for open requests: {entry['requests']}. Ctrl-C again ends them.")

    def close(self) -> None:
        if self._total.requests:
            _write(f"\nRequests: {self._total.requests:,}. Tokens: {self._total.describe(per_stream=True)}.")

    def _show_request(self, entry: dict[str, Any]) -> None:
        if entry["method"] in ("GET", "OPTIONS") and entry["status"] < 400:
            return
        tally = msgspec.convert(entry, Tally)
        self._total.add(tally)
        outcome = f"  {tally.describe()}" * bool(tally.requests) + f"  {entry.get('code', '')}".rstrip()
        tenant = f"{entry['tenant']} " if "tenant" in entry else ""
        route = entry["route"] + (f" {entry['model']}" if self.names_models and "model" in entry else "")
        self._print(f"{tenant}{entry['method']} {route} {entry['status']} {entry['seconds']:.2f} s{outcome}")

    def _print(self, line: str, traceback: str = "") -> None:
        _write(f"{time.strftime('%H:%M:%S')} {line}\n{traceback}".rstrip())


def _write(text: str) -> None:
    with suppress(OSError):  # The services go on running after whoever read our output has gone.
        print(text, file=sys.stderr)
