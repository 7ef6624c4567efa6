"""Parses `--engine`: the address of an external backend (an SGLang or vLLM pod) and of its KV events."""

import re
from dataclasses import dataclass

from yarl import URL

from draftmesh.errors import DraftmeshError

_FORM = re.compile(
    r"(?P<kind>sglang|vllm)=(?P<url>https?://[^\s,/@?#]+)/?"
    r"(,events=(?P<events>(tcp|ipc)://\S+))?"
)


@dataclass(frozen=True)
class BackendAddress:
    kind: str
    url: str
    events: str | None
    """The KV-event endpoint with options such as `replay`, in the form that kv-index's --connect takes."""


def pod_of(url: str) -> str:
    """Returns `host:port`, the name that KV events and kv-index's scores use for the server at `url`."""
    parsed = URL(url)
    return f"{parsed.host_subcomponent}:{parsed.port}"


def parse_backends(values: tuple[str, ...]) -> list[BackendAddress]:
    backends: dict[str, BackendAddress] = {}
    for value in values:
        if not (match := _FORM.fullmatch(value)):
            raise DraftmeshError(
                f"Invalid value {value!r} for --engine: write sglang=URL or vllm=URL with no path, "
                "then ,events=ENDPOINT and ,replay=ENDPOINT if the backend publishes KV events."
            )
        backend = BackendAddress(**match.groupdict())
        try:
            pod = pod_of(backend.url)
        except ValueError as error:
            raise DraftmeshError(f"Invalid value {value!r} for --engine: {error}.") from None
        if backends.setdefault(pod, backend) is not backend:
            raise DraftmeshError(f"--engine names {pod} twice.")
    return list(backends.values())
