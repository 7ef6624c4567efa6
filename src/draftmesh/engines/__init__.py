"""The drafter inside other engines, which docs/guide/engines.md describes."""
