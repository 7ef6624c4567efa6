"""Priorities in vLLM's sense: 0 is the default, and a lower number is served sooner.

A request above 0 is background work, which yields to every tenant's other requests. Beyond that, a number only orders
the requests of one tenant, so no tenant gains on another by choosing one.
"""

from typing import Annotated

import msgspec

LOWEST_PRIORITY = 2**63 - 1
Priority = Annotated[int, msgspec.Meta(ge=-(2**63), le=LOWEST_PRIORITY)]

YIELDING_WEIGHT = 1 / 8
"""The time that yielding work gets for each second of the work that it yields to, so that it never starves."""


def is_background(priority: int) -> bool:
    return priority > 0
