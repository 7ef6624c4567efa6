"""An estimate of the worker's time that drafts save, which `draftmesh stats` sums up.

Each step is compared with the plain steps that would have given the same requests the same tokens, at the same batch
size. Both are priced by the worker's `StepCost`, which every step corrects.

- Each token after a step's first saves its request's share of a plain step. In a batch of eight, that is an eighth.
  The gain goes to the source of the accepted node that led to the token.
- Each node, accepted or not, costs its source an equal share of what the nodes added to the pass.
- A draft model or a head is also charged the measured time of its own passes.
- The drafter searches all texts at once, so the measured time of that, and of learning from the step, goes to `LOOKUP`.

The sum is negative where drafts cost more than they gain. It is the worker's time and not the clients': eight streams
that each end a second sooner in one batch have saved the worker one second.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from draftmesh.cython_ext.draft.source_names import PREDICTED, SOURCES
from draftmesh.services.worker.draft.step_cost import StepCost
from draftmesh.shared.tally import LOOKUP
from draftmesh.shared.wire import Step


class StepSavings:
    """The prices of one step."""

    def __init__(
        self,
        cost: StepCost,
        nodes: Sequence[int],
        other_rows: int,
        *,
        drafting_requests: int,
        drafting_s: float,
        proposers_s: Mapping[int, float],
    ) -> None:
        """`nodes` has the tree size of each generating request. `drafting_s` includes `proposers_s`, by source."""
        plain_rows = len(nodes) + other_rows
        self._cost, self._nodes, self._has_prefill = cost, sum(nodes), other_rows > 0
        self._plain_row_s = cost.rows_s(len(nodes)) / len(nodes)
        self._nodes_s = cost.rows_s(plain_rows + self._nodes) - cost.rows_s(plain_rows)
        spent_s = {SOURCES[source]: seconds for source, seconds in proposers_s.items()}
        spent_s[LOOKUP] = drafting_s - sum(spent_s.values())
        self._overheads_s = {name: -seconds / max(1, drafting_requests) for name, seconds in spent_s.items()}

    def of(self, step: Step, context: int, *, learning_s: float = 0.0, experts_s: float = 0.0) -> dict[str, float]:
        """Returns one request's saving by source. `experts_s` is the whole pass's surcharge for the experts it read."""
        saved_s = defaultdict(float, self._overheads_s)
        saved_s[LOOKUP] -= learning_s
        if step.drafted:
            nodes_s = max(0.0, self._nodes_s + (0.0 if self._has_prefill else experts_s))
            node_s = nodes_s / self._nodes + context * self._cost.pair_s
            token_s = self._plain_row_s + self._cost.reading_s(context)
            for source in step.drafted:
                saved_s[SOURCES[source & ~PREDICTED]] -= node_s
            for source in step.sources[:-1]:
                saved_s[SOURCES[source & ~PREDICTED]] += token_s
        return dict(saved_s)
