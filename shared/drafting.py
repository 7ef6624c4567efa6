"""Builds a drafter from its settings."""

from draftmesh.cython_ext.draft.drafter import Drafter
from draftmesh.shared.settings import DraftSettings


def new_drafter(settings: DraftSettings) -> Drafter:
    return Drafter(
        policy=settings.policy,
        learn=not settings.fixed_draft,
        corpus_nodes=settings.corpus_nodes,
        min_breadth=settings.min_breadth,
        max_breadth=settings.max_breadth,
        history_nodes=settings.history_nodes,
        history_depth=settings.history_depth,
    )
