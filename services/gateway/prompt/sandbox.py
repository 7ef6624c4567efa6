"""The Jinja environment of chat templates. They come from downloaded files, so they are not trusted."""

import json
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace


def template_environment() -> jinja2.Environment:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _raise_exception,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        "dict": _DictFactory(),
        "namespace": lambda *mapping, **members: _PublicNamespace(dict(*mapping, **members)),
    }
    return environment


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset("+")

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Templates add a schema's values to their text as if all were strings, as gpt-oss's does with a default."""
        if isinstance(left, str) and (right is None or isinstance(right, int | float | list | dict)):
            right = _to_json(right)
        return super().call_binop(context, operator, left, right)


class _DictFactory:
    """Stands in for the class `dict`, through which a template would reach the methods that change a dictionary."""

    def __call__(self, /, *mapping: Any, **members: Any) -> dict[Any, Any]:
        return dict(*mapping, **members)

    def fromkeys(self, keys: Any, value: object = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


class _PublicNamespace(Namespace):
    """Python and Jinja look hooks such as `__html__` up on an object, so a template may not store one."""

    def __init__(self, members: dict[Any, Any]) -> None:
        super().__init__()
        for name, value in members.items():
            self[name] = value

    def __setitem__(self, name: str, value: object) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot have the attribute {name!r}")
        super().__setitem__(name, value)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
