"""The value of `--engine`: an SGLang or vLLM pod, and where it announces its cache."""

import re
from dataclasses import dataclass

from yarl import URL

from draftmesh.errors import DraftmeshError

_FORM = re.compile(
    r"(?P<kind>sglang|vllm)=(?P<url>https?://[^\s,/@?#]+)/?"
    r"(,events=(?P<events>(tcp|ipc)://\S+))?"
)


@dataclass(frozen=True)
class EngineAddress:
    kind: str
    url: str
    events: str | None
    """As kv-index's --connect takes it: an endpoint, and options such as `replay`."""


def pod_of(url: str) -> str:
    """The name that KV events and kv_index's scores have for the server at `url`."""
    parsed = URL(url)
    return f"{parsed.host_subcomponent}:{parsed.port}"


def parse_engines(values: tuple[str, ...]) -> list[EngineAddress]:
    engines: dict[str, EngineAddress] = {}
    for value in values:
        if not (match := _FORM.fullmatch(value)):
            raise DraftmeshError(
                f"Invalid value {value!r} for --engine: write sglang=URL or vllm=URL with no path, "
                "then ,events=ENDPOINT and ,replay=ENDPOINT if it has them."
            )
        engine = EngineAddress(**match.groupdict())
        try:
            pod = pod_of(engine.url)
        except ValueError as error:
            raise DraftmeshError(f"Invalid value {value!r} for --engine: {error}.") from None
        if engines.setdefault(pod, engine) is not engine:
            raise DraftmeshError(f"--engine names {pod} twice.")
    return list(engines.values())
