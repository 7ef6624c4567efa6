"""llguidance's reports as errors for the user, who wrote a schema and knows nothing of the grammar made from it."""

import re

from draftmesh.errors import DraftmeshError

_MAX_CAUSE_CHARS = 300
_BAD_PATTERN = re.compile(r"regex parse error:\n(?P<pattern>.*)\n[ ^]*\nerror: (?P<cause>[^\n]*)", re.DOTALL)
_OUR_GRAMMAR = re.compile(r"^at \d+\(\d+\):|^ *\d* \|.*$|^ *\^+ *$", re.MULTILINE)
"""A report's position and quoted source, which refer to the generated grammar."""
_REWORDED = {
    "failed to compile JSON schema: ": "",
    "Enable 'coerce_one_of' option to approximate oneOf with anyOf": "Use anyOf",
    "; either increase limits.initial_lexer_fuel or disable limits.precompute_large_lexemes": ", as it is too complex",
    "; consider making your grammar left-recursive if it's right-recursive": "",
}
"""Mostly advice about llguidance's options, which a request cannot set."""


def unenforceable(param: str, report: str) -> DraftmeshError:
    if found := _BAD_PATTERN.search(report):
        cause = f"{found['cause']}, in the pattern `{found['pattern'].strip()}`"
    else:
        cause = " ".join(_OUR_GRAMMAR.sub("", report).split())
        for theirs, ours in _REWORDED.items():
            cause = cause.replace(theirs, ours)
    if len(cause) > _MAX_CAUSE_CHARS:
        cause = f"{cause[: _MAX_CAUSE_CHARS // 2]} ... {cause[-_MAX_CAUSE_CHARS // 2 :]}"
    return DraftmeshError(f"`{param}` cannot be enforced: {cause.rstrip('.')}.", param=param)
