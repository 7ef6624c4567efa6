"""The input of one forward pass, as flat arrays of integers."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

PAGE_SIZE = 16
"""The number of tokens in one page of the KV cache."""


def slot_of(pages: Sequence[int], index: int) -> int:
    """Returns the KV cache slot of a sequence's token number `index`."""
    return pages[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Batch:
    """The new tokens of several sequences, packed one row each.

    A sequence's rows are its trunk, which continues what is cached, and then any drafted nodes, which branch off the
    trunk's last row. Rows are stored in that order, so a node's index in its sequence can exceed its position. A row
    attends to the trunk up to itself and to its own ancestors.

    Sliding layers may have pages of their own. Recurrent layers have a state for each sequence, which starts empty at
    position 0, and which a pass leaves at the end of the trunk.
    """

    def __init__(
        self,
        pages_stride: int,
        moves: Sequence[int] = (),
        window_moves: Sequence[int] = (),
        state_moves: Sequence[int] = (),
    ) -> None:
        self.tokens = array("i")  # [row]
        self.positions = array("i")  # [row]
        self.slots = array("i")  # [row]: the cache slot for the row's key and value
        self.parents = array("i")  # [row]: a node's parent row, or -1 in the trunk
        self.starts = array("i", [0])  # [sequence + 1]: first row
        self.pages = array("i")  # [sequence, pages_stride]
        self.pages_stride = pages_stride
        self.output_rows = array("i")  # [output]: the rows whose logits are wanted
        self.moves = array("i", moves)  # [move, (from, to)]: slots to copy, in order, before anything else
        self.states = array("i")  # [sequence]
        self.first_nodes = array("i")  # [sequence]: how many nodes the sequences before it have
        # [move, (from, to, node)]: recurrent states to copy, in order, before the pass. Unless `node` is -1, the state
        # is first advanced by that node of the previous batch.
        self.state_moves = array("i", state_moves)
        self.nodes = 0
        self.output_spans: list[slice] = []  # [sequence]: its part of `output_rows`
        self.input_hidden: Floats | None = None  # [row, hidden size]: for a head, the hidden state before each token
        self._window_moves = window_moves
        self._added: list[tuple[Any, ...]] = []

    @property
    def has_moves(self) -> bool:
        return bool(self.moves or self._window_moves or self.state_moves)

    def add(
        self,
        pages: Sequence[int],
        cached: int,
        trunk: Sequence[int],
        nodes: Sequence[int] = (),
        parents: Sequence[int] = (),
        *,
        outputs: int,
        window_pages: Sequence[int] = (),
        state: int = 0,
    ) -> None:
        """Adds a sequence. `parents` index `nodes`, with -1 for the trunk. The last `outputs` rows get logits."""
        self._added.append((pages, window_pages or pages, cached, trunk, nodes, parents, outputs))
        self.states.append(state)
        self.first_nodes.append(self.nodes)
        self.nodes += len(nodes)
        self.tokens.extend(trunk)
        self.positions.extend(range(cached, cached + len(trunk)))
        self.parents.extend([-1] * len(trunk))
        first_node = len(self.tokens)
        self.tokens.extend(nodes)
        for parent in parents:
            self.parents.append(first_node + parent)
            self.positions.append(self.positions[first_node + parent] + 1)
        self.slots.extend([slot_of(pages, index) for index in range(cached, cached + len(trunk) + len(nodes))])
        end = len(self.tokens)
        self.starts.append(end)
        self.pages.extend(pages)
        self.pages.extend([0] * (self.pages_stride - len(pages)))
        self.output_spans.append(slice(len(self.output_rows), len(self.output_rows) + outputs))
        self.output_rows.extend(range(end - outputs, end))

    def view(self, *, window: bool, outputs_only: bool) -> "Batch":
        """Returns the batch as one kind of attention layer sees it.

        With `window`, the view has the sliding layers' pages. With `outputs_only`, it has only the output rows.
        """
        if not window and not (outputs_only and len(self.output_rows) < len(self.tokens)):
            return self
        view = Batch(self.pages_stride, self._window_moves if window else self.moves)
        for pages, window_pages, cached, trunk, nodes, parents, outputs in self._added:
            skipped = len(trunk) + len(nodes) - outputs if outputs_only else 0
            if skipped < len(trunk):
                view.add(
                    window_pages if window else pages,
                    cached + skipped,
                    trunk[skipped:],
                    nodes,
                    parents,
                    outputs=outputs,
                )
        return view
