from typing_extensions import Buffer, disjoint_base

@disjoint_base
class ExpertTable:
    def __new__(cls, usual: Buffer) -> ExpertTable:
        """`usual` has the first estimate of each expert's chance to be chosen by a row."""

    def learn(self, scope: int, tokens: Buffer, chosen: Buffer) -> None:
        """Notes which experts the rows of `tokens` chose. `chosen` is [row, expert], with a 1 for each."""

    def start(self) -> None:
        """Starts predicting a pass, which has no rows yet."""

    def add(self, scope: int, token: int) -> float:
        """Adds a row to the pass, and returns how many more experts that is expected to read."""
