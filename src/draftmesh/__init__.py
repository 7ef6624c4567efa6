"""Lossless speculative decoding, drafted from your own text.

The names in `__all__` are the public Python API, which docs/guide/python-api.md describes. All submodules but
`processors`, `transformers` and `engines` are internal.
"""

from typing import TYPE_CHECKING

__all__ = ["Corpus", "Draft", "Drafter", "DraftmeshError", "Session"]

if TYPE_CHECKING:
    from draftmesh._api import Corpus, Draft, Drafter, DraftmeshError, Session
else:
    # Every command and service imports this package, and most of them never draft.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from draftmesh import _api

        return getattr(_api, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
