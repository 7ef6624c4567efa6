"""What `up` prints of its services' JSON logs."""

import sys
import time
from typing import Any, Literal

import msgspec

from draftmesh.shared.tally import Tally

LogFormat = Literal["text", "json", "warnings"]

_NEWS = ("using ", "corpus published", "corpus deleted")
_BOOKKEEPING = {"event", "level", "timestamp", "request_id", "exception", "version"}


class MeshConsole:
    def __init__(self, log_format: LogFormat) -> None:
        self._format = log_format
        self._total = Tally()
        self._held: list[str] | None = []

    def show(self, command: str, line: bytes) -> None:
        """Takes a line that a service wrote to standard error."""
        try:
            entry = msgspec.json.decode(line, type=dict[str, Any])
        except (msgspec.DecodeError, UnicodeDecodeError):
            entry = {}
        if self._format == "json" or "event" not in entry:
            print(line.decode(errors="replace").rstrip("\n"), file=sys.stderr)
        elif entry["event"] == "request":
            if command == "gateway" and self._format == "text":
                self._show_request(entry)
        elif entry["level"] != "info" or (self._format == "text" and entry["event"].startswith(_NEWS)):
            details = ", ".join(f"{key}: {value}" for key, value in entry.items() if key not in _BOOKKEEPING)
            self._print(f"{command}: {entry['event']}" + f" ({details})" * bool(details), entry.get("exception", ""))
        elif entry["event"] == "draining" and entry["requests"] and command == "gateway":
            self._print(f"Waiting for open requests: {entry['requests']}. Ctrl-C again ends them.")

    def release(self) -> None:
        """Until now, lines were held back so that the greeting comes first."""
        held, self._held = self._held, None
        for text in held or ():
            print(text, file=sys.stderr)

    def close(self) -> None:
        self.release()
        if self._total.requests:
            print(f"\nRequests: {self._total.requests:,}. Tokens: {self._total.describe()}.", file=sys.stderr)

    def _show_request(self, entry: dict[str, Any]) -> None:
        if entry["method"] in ("GET", "OPTIONS") and entry["status"] < 400:
            return
        tally = msgspec.convert(entry, Tally)
        self._total.add(tally)
        outcome = f"  {tally.describe()}" if tally.steps else f"  {entry.get('code', '')}".rstrip()
        self._print(f"{entry['method']} {entry['route']} {entry['status']} {entry['seconds']:.2f} s{outcome}")

    def _print(self, line: str, traceback: str = "") -> None:
        text = f"{time.strftime('%H:%M:%S')} {line}\n{traceback}".rstrip()
        if self._held is None:
            print(text, file=sys.stderr)
        else:
            self._held.append(text)
