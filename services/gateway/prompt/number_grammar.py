"""Numbers between two bounds, as a lexeme that compares their digits.

llguidance's own bounds are doubles, which round integers beyond 2**53, and it allows no exponent under them.
"""

import math
from decimal import Decimal
from typing import NamedTuple

from draftmesh.services.gateway.generation.messages import Json
from draftmesh.services.gateway.prompt.lark import Lark, either

_WHOLE = "(0|[1-9][0-9]*)"
_FRACTION = r"(\.[0-9]+)?"
_MANTISSA = f"[1-9]{_FRACTION}"
_UNSIGNED = f"/{_WHOLE}{_FRACTION}|{_MANTISSA}[eE][+-]?[0-9]{{1,3}}/"
_MOST_DECIMALS = 20
_MOST_DIGITS = 100
_NOTHING = '("a" & "b")'

INTEGER = f"/-?{_WHOLE}/"
NUMBER = f"/-?{_WHOLE}{_FRACTION}([eE][+-]?[0-9]{{1,3}})?/"
# JSON Schema counts 3.0 and 1.5e3 as integers: the exponent must cover the decimals that are not zero.
_COVERED_DECIMALS = "|".join(rf"\.[0-9]{{1,{n}}}0{{0,8}}[eE]\+?0{{0,2}}{n}" for n in range(1, _MOST_DECIMALS + 1))
WHOLE_NUMBER = rf"/-?({_WHOLE}(\.0{{1,16}})?([eE]\+?[0-9]{{1,3}})?|[0-9]({_COVERED_DECIMALS}))/"


class Bound(NamedTuple):
    value: Decimal
    is_exclusive: bool


def bounds_of(schema: Json) -> tuple[Bound | None, Bound | None]:
    """Returns the tightest lower and upper bound.

    Draft 4 writes an exclusive one as a flag beside the plain keyword.
    """

    def given(plain: str, exclusive: str) -> list[Bound]:
        pairs = (schema.get(plain), schema.get(exclusive) is True), (schema.get(exclusive), True)
        return [Bound(Decimal(str(value)), is_exclusive) for value, is_exclusive in pairs if is_number(value)]

    upper = given("maximum", "exclusiveMaximum")
    return (
        max(given("minimum", "exclusiveMinimum"), default=None),
        min(upper, key=lambda bound: (bound.value, not bound.is_exclusive), default=None),
    )


def is_number(value: object) -> bool:
    """Whether `value` is a number of a size that this module takes."""
    return abs(value) < 10**_MOST_DIGITS if type(value) is int else type(value) is float


def has_room(lower: Bound | None, upper: Bound | None, *, for_integer: bool) -> bool:
    if lower is None or upper is None:
        return True
    if for_integer:
        least = math.floor(lower.value) + 1 if lower.is_exclusive else math.ceil(lower.value)
        return least < upper.value if upper.is_exclusive else least <= upper.value
    return lower.value < upper.value if lower.is_exclusive or upper.is_exclusive else lower.value <= upper.value


def between(lark: Lark, spellings: str, lower: Bound | None, upper: Bound | None) -> str:
    """Returns a lexeme for those of `spellings` that lie within the bounds.

    If there is a bound, a number with an exponent must have one digit before the point, as 2.5e-3 has.
    """
    conditions = [spellings, f'("-"? {_UNSIGNED})'] if lower or upper else [spellings]
    if lower:
        conditions.append("~" + either([_less(lower.value), *[equal(lower.value)] * lower.is_exclusive]))
    if upper:
        conditions.append(either([_less(upper.value), *[equal(upper.value)] * (not upper.is_exclusive)]))
    return lark.lexeme(" & ".join(conditions))


def equal(value: Decimal) -> str:
    if not value:
        return r"/-?0(\.0+)?/"
    mantissa, exponent = _scientific(value)
    power = f"{'-' if exponent < 0 else '[+]?' if exponent else '[+-]?'}0{{0,2}}{abs(exponent)}"
    return f"/{'-' * (value < 0)}({_same(_plain(value))}|{_same(mantissa)}[eE]{power})/"


def _less(bound: Decimal) -> str:
    if bound > 0:
        return f'("-" {_UNSIGNED} | {_unsigned_less(bound)})'
    smaller = f" & ~{_unsigned_less(bound)}" if bound else ""
    return f'("-" ({_UNSIGNED} & ~{equal(bound.copy_abs())}{smaller}))'


def _unsigned_less(bound: Decimal) -> str:
    """Returns the grammar of the numbers without a sign that are less than the bound's magnitude."""
    mantissa, exponent = _scientific(bound)
    size = str(abs(exponent))
    if exponent > 0:
        lower_power = f"/-[0-9]+|[+]?0*({'|'.join(_fewer(size))})/"
    else:
        lower_power = f'("-" (/[0-9]+/ & ~/0*({"|".join([*_fewer(size), size])})/))'
    same_power = f"/{'-' if exponent < 0 else '[+]?' if exponent else '[+-]?'}0*{size}/"
    return either(
        [
            _below(_plain(bound)),
            f"/{_MANTISSA}[eE]/ {lower_power}",
            f"({_below(mantissa)} & /{_MANTISSA}/) /[eE]/ {same_power}",
        ]
    )


def _plain(value: Decimal) -> str:
    """Returns the digits of the magnitude, with a point and without zeros at the end."""
    whole, _, fraction = format(value.copy_abs(), "f").partition(".")
    return f"{whole}.{fraction.rstrip('0')}"


def _scientific(value: Decimal) -> tuple[str, int]:
    digits = "".join(map(str, value.as_tuple().digits)).strip("0")
    return f"{digits[0]}.{digits[1:]}", value.adjusted()


def _same(digits: str) -> str:
    whole, fraction = digits.split(".")
    return rf"{whole}\.{fraction}0{{0,16}}" if fraction else rf"{whole}(\.0{{1,16}})?"


def _below(digits: str) -> str:
    """Returns the grammar of the numbers without sign or exponent that are less than `digits`."""
    whole, fraction = digits.split(".")
    options = [f"({each}){_FRACTION}" for each in _fewer(whole)]
    for place, digit in enumerate(fraction):
        if digit != "0":
            start = fraction[:place]
            options.append(rf"{whole}\.{start}[0-{int(digit) - 1}][0-9]*")
            options.append(rf"{whole}\.{start.rstrip('0')}0*" if start.strip("0") else rf"{whole}(\.0+)?")
    return f"/{'|'.join(options)}/" if options else _NOTHING


def _fewer(whole: str) -> list[str]:
    """Returns patterns for the whole numbers below `whole`."""
    patterns = [f"0|[1-9][0-9]{{0,{len(whole) - 2}}}"] if len(whole) > 1 else []
    for place, digit in enumerate(whole):
        least = int(place == 0 and len(whole) > 1)
        if int(digit) > least:
            patterns.append(f"{whole[:place]}[{least}-{int(digit) - 1}][0-9]{{{len(whole) - place - 1}}}")
    return patterns
