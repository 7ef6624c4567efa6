"""Collectors that keep several models' series apart."""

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


class LabelledCollector(Collector):
    """Adds the model's name to every series of `source`."""

    def __init__(self, source: Collector, model_name: str) -> None:
        self._source, self._label = source, {"model_name": model_name}

    def collect(self) -> Iterator[Metric]:
        for family in self._source.collect():
            family.samples = [sample._replace(labels=sample.labels | self._label) for sample in family.samples]
            yield family
