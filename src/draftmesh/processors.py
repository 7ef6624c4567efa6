"""The public interface of logit processors, which docs/processors.md describes."""

from draftmesh.shared.processors import LogitsProcessor

__all__ = ["LogitsProcessor"]
