"""msgspec's validation errors as errors for a client."""

import re
from typing import get_args

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.fields import TokenIdKey
from draftmesh.services.gateway.generation.tools import ToolName

_RULES = {
    get_args(ToolName)[1].pattern: "a name in ASCII without spaces, double quotes or backslashes, such as get_time",
    get_args(TokenIdKey)[1].pattern: "a token id",
}
"""Each pattern of a request's fields in words, since msgspec quotes only the regular expression."""


def invalid_request(error: msgspec.ValidationError) -> DraftmeshError:
    problem = str(error)
    for pattern, rule in _RULES.items():
        problem = problem.replace(f"`str` matching regex {pattern!r}", rule)
    field = re.search(r"(?:`\$\.|required field `)(\w+)[^`]*`$", problem)
    return DraftmeshError(f"Invalid request: {problem}.", param=field[1] if field else None)
