"""SGLang's n-gram flags, as another way to give our own settings."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from cyclopts import Parameter

from draftmesh.errors import DraftmeshError
from draftmesh.shared.settings import DraftSettings

Drafting = TypeVar("Drafting", bound=DraftSettings)

_POLICIES = {"BFS": "recency", "PROB": "frequency"}
_DEFAULTS = {"draft_tokens": 11, "history_depth": 18, "history_nodes": 10_000_000}


@Parameter(name="*", group="SGLang's flags")
@dataclass(frozen=True, kw_only=True)
class SglangFlags:
    speculative_algorithm: Literal["NGRAM"] | None = None
    """This flag is accepted, and changes nothing."""
    speculative_num_draft_tokens: int | None = None
    """The same as --draft-tokens plus one, since SGLang counts the root."""
    speculative_ngram_match_type: Literal["BFS", "PROB"] | None = None
    """BFS is --policy recency, and PROB is --policy frequency."""
    speculative_ngram_min_bfs_breadth: int | None = None
    """The same as --min-breadth."""
    speculative_ngram_max_bfs_breadth: int | None = None
    """The same as --max-breadth."""
    speculative_ngram_max_trie_depth: int | None = None
    """The same as --history-depth."""
    speculative_ngram_capacity: int | None = None
    """The same as --history-nodes."""
    speculative_ngram_external_corpus_path: Path | None = None
    """A corpus to load at start."""
    speculative_ngram_external_sam_budget: int | None = None
    """The same as --corpus-nodes. It selects --policy recency unless a match type is given."""
    speculative_ngram_external_corpus_max_tokens: int | None = None
    """The same as --max-total-corpus-tokens."""

    def applied_to(self, settings: Drafting) -> Drafting:
        """Overrides our settings with the given flags. Choosing one of SGLang's policies also applies its defaults."""
        match_type, budget = self.speculative_ngram_match_type, self.speculative_ngram_external_sam_budget
        tree_size = self.speculative_num_draft_tokens
        self._require_above("num-draft-tokens", 0)
        self._require_above("ngram-min-bfs-breadth", 0)
        self._require_above("ngram-max-bfs-breadth", 0)
        self._require_above("ngram-max-trie-depth", 1)
        self._require_above("ngram-capacity", 0)
        self._require_above("ngram-external-sam-budget", -1)
        self._require_above("ngram-external-corpus-max-tokens", 0)
        changes: dict[str, Any] = {}
        if match_type or budget is not None:
            ours = DraftSettings()
            changes = {
                name: value for name, value in _DEFAULTS.items() if getattr(settings, name) == getattr(ours, name)
            }
            changes["policy"] = _POLICIES[match_type or "BFS"]
            self._check_budget(tree_size or 1 + changes.get("draft_tokens", settings.draft_tokens))
        given = {
            "draft_tokens": tree_size and tree_size - 1,
            "min_breadth": self.speculative_ngram_min_bfs_breadth,
            "max_breadth": self.speculative_ngram_max_bfs_breadth,
            "history_depth": self.speculative_ngram_max_trie_depth,
            "history_nodes": self.speculative_ngram_capacity,
            "corpus_nodes": budget,
            "max_total_corpus_tokens": self.speculative_ngram_external_corpus_max_tokens,
        }
        changes |= {name: value for name, value in given.items() if value is not None and hasattr(settings, name)}
        return replace(settings, **changes)

    def _require_above(self, flag: str, bound: int) -> None:
        value = getattr(self, "speculative_" + flag.replace("-", "_"))
        if value is not None and value <= bound:
            raise DraftmeshError(f"--speculative-{flag} must be at least {bound + 1}, not {value}.")

    def _check_budget(self, tree_size: int) -> None:
        budget, least = (
            self.speculative_ngram_external_sam_budget or 0,
            bool(self.speculative_ngram_external_corpus_path),
        )
        if not least <= budget < tree_size:
            raise DraftmeshError(
                f"--speculative-ngram-external-sam-budget must be from {least:d} to {tree_size - 1} "
                f"(--speculative-num-draft-tokens less one), not {budget}."
            )


NO_FLAGS = SglangFlags()
