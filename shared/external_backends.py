"""Parses `--engine`: the address of an external backend (an SGLang or vLLM pod) and of its KV events.

A pod cannot honour every field. A request with one of these goes to a backend that can. "Sampling" means a temperature
of 1e-5 or more.

Neither kind has:

- `response_format`, or `tools` where a mask enforces them, since our workers compile the grammars;
- `logprobs` or `max_tokens: 0`, which are not translated;
- `logits_processors`, or `top_n_sigma` when sampling;
- `prediction`, `corpora` or `speculation: false`, which steer our drafter;
- `seed` when sampling, since they would sample with other noise;
- a `temperature` below 0.01 or above 2 when sampling, since vLLM raises the one and refuses the other.

vLLM lacks:

- over 1,024 `logit_bias` entries, or `min_tokens` with over 128 stop ids, which would crash the pod;
- `min_p` with `top_p` when sampling, since it applies `min_p` first.

SGLang lacks:

- `min_p` when sampling, which it may skip while speculating;
- `top_k` with `top_p` when sampling, since it does not renormalise between them;
- `repetition_penalty`, since it leaves the prompt out;
- `frequency_penalty` and `presence_penalty`, which it may hold fixed across a draft;
- `stop_token_ids` with `ignore_eos`, since it then ignores both kinds of end.
"""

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
