"""The orders in which a grammar takes an object's members.

For any order, the parameter of llguidance's parametric rules holds a bit for each member that was written.
"""

from collections.abc import Iterable, Sequence

from draftmesh.services.gateway.prompt.lark import Lark, either

PARAMETER_BITS = 64


class Permutation:
    """Each of the first 64 keys has a bit, the required ones first. The other keys may repeat or be missing."""

    def __init__(self, keys: Iterable[str], required: Sequence[str]) -> None:
        ordered = list(dict.fromkeys([*required, *keys]))
        self.tracked, self.untracked = ordered[:PARAMETER_BITS], ordered[PARAMETER_BITS:]
        self.has_required = _all_of(min(len(required), PARAMETER_BITS))
        """The condition that all required keys were written. `has_all` is the same for all keys that have a bit."""
        self.has_all = _all_of(len(self.tracked))

    def then(self, key: str, rule: str) -> str:
        """Returns the end of the alternative that writes `key`, which goes on with the parametric `rule` if
        the key is new.
        """
        if key not in self.tracked:
            return f"{rule}::_"
        bit = self.tracked.index(key)
        return f"{rule}::set_bit({bit}) %if bit_clear({bit})"


def in_order(lark: Lark, members: dict[str, str], required: list[str], other: str | None, comma: str) -> str:
    """Returns the grammar of one member or more, in the schema's order, followed by any unlisted ones."""
    # The rules are built from the back: what may follow once a member was written, and what may come first.
    later = f"({comma} {other})*" if other else ""
    first = [f"{other} {later}"] if other else []
    for key, member in reversed(members.items()):
        first = [lark.rule(either([f"{member} {later}", *([] if key in required else first)]))]
        later = lark.rule(f"({comma} {member}){'' if key in required else '?'} {later}")
    return first[0]


def in_any_order(lark: Lark, members: dict[str, str], required: list[str], other: str | None, comma: str) -> str:
    """Returns the grammar of one member or more in any order, among them all that are required."""
    seen = Permutation(members, required)
    # Members without a bit repeat to the left, which llguidance parses in constant space however many there are.
    loose = either(each) if (each := [members[key] for key in seen.untracked] + ([other] if other else [])) else None
    if not seen.tracked:
        return f"{loose} ({comma} {loose})*"
    pick, rest = lark.new_name(), lark.new_name()
    run = f"({comma} {loose})*" if loose else ""
    lark.define(f"{pick}::_", " | ".join(f"{members[key]} {run} {seen.then(key, rest)}" for key in seen.tracked))
    lark.define(f"{rest}::_", f'"" %if {seen.has_required} | {comma} {pick}::_ %if not({seen.has_all})')
    if not loose:
        return f"{pick}::0"
    return either([f"({loose} {comma})* {pick}::0", *[f"{loose} {run}"] * (not required)])


def _all_of(bits: int) -> str:
    return f"is_ones([0:{bits}])" if bits else "true"
