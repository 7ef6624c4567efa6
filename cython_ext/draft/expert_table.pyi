from typing_extensions import Buffer, disjoint_base

@disjoint_base
class ExpertTable:
    def __new__(cls, usual: Buffer) -> ExpertTable:
        """`usual` has the first estimate of each expert's chance to be chosen by a row."""

    def learn(self, scope: int, tokens: Buffer, chosen: Buffer, first: int) -> None:
        """Notes the experts of `tokens`, whose rows of `chosen` start at `first`. That is a flat [row, expert]."""

    def count(self, chosen: Buffer) -> int:
        """Returns how many experts any row chose."""

    def start(self) -> None:
        """Starts predicting a pass, which has no rows yet."""

    def add(self, scope: int, token: int) -> float:
        """Adds a row to the pass, and returns how many more experts that is expected to read."""
