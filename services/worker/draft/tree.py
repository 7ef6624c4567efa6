"""A request's draft for one step."""

from dataclasses import dataclass, field

from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.services.worker.sampling.grammar import GrammarState

_GRAMMAR = SOURCES.index("grammar")


@dataclass(frozen=True, slots=True)
class Tree:
    """A tree of drafted nodes.

    They are listed best first, so every prefix is a tree too. A parent of -1 is the root.
    """

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def forced(self) -> int:
        """How many of the first nodes are a chain that the grammar forces."""
        return self.sources.count(_GRAMMAR)

    def paths(self) -> list[list[int]]:
        """Returns the tokens from the root to each node."""
        paths: list[list[int]] = []
        for parent, token in zip(self.parents, self.tokens, strict=True):
            paths.append([*paths[parent], token] if parent >= 0 else [token])
        return paths

    def best(self, count: int) -> "Tree":
        return Tree(self.tokens[:count], self.parents[:count], self.sources[:count], self.scores[:count])


def prepend_grammar_tokens(forced: list[int], guesses: Tree, grammar: GrammarState) -> Tree:
    """Returns a chain of the tokens that the grammar forces, followed by the guesses that it allows after them."""
    count = len(forced)
    tree = Tree(list(forced), list(range(-1, count - 1)), [_GRAMMAR] * count, [1.0] * count)
    kept = {-1: (count - 1, forced)}  # This maps each guess that is kept to its new index and the tokens of its path.
    for node, (parent, token) in enumerate(zip(guesses.parents, guesses.tokens, strict=True)):
        if parent in kept and grammar.allows(path := [*kept[parent][1], token]):
            kept[node] = len(tree), path
            tree.tokens.append(token)
            tree.parents.append(kept[parent][0])
            tree.sources.append(guesses.sources[node])
            tree.scores.append(guesses.scores[node])
    return tree
