"""One exposition of several models' series."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client import Metric
from prometheus_client.registry import Collector


class MergedCollector(Collector):
    """Joins the families of one name, which an exposition may have only once.

    Each model can thus have a registry of its own, which comes and goes with it.
    """

    def __init__(self, sources: Callable[[], Iterable[Collector]]) -> None:
        self._sources = sources

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for source in self._sources():
            for family in source.collect():
                if (first := families.setdefault(family.name, family)) is not family:
                    first.samples += family.samples
        yield from families.values()
