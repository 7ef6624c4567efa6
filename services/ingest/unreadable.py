"""Finds every file that cannot be read, since a build stops at the first one."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.documents import read_documents
from draftmesh.services.ingest.sources import Source


def problems_of(sources: Iterable[Source]) -> dict[Source, str]:
    """Reads each source to its end, and returns the errors. Pipes are skipped, since they can be read only once."""
    problems = {}
    for source in sources:
        try:
            deque(chain.from_iterable(read_documents([] if source.is_pipe else [source])), maxlen=0)
        except DraftmeshError as error:
            problems[source] = str(error)
    return problems


def all_unreadable(problems: list[str]) -> DraftmeshError:
    lines = "".join(f"\n  {problem}" for problem in problems)
    return DraftmeshError(
        f"Files that cannot be read: {len(problems):,}. --skip-unreadable builds without them.{lines}"
    )


@contextmanager
def naming_all_unreadable(sources: list[Source]) -> Iterator[None]:
    """Turns a build's error about one bad file into an error that lists all the unreadable files.

    The files are read again only after a failure, so a successful build pays nothing for this.
    """
    try:
        yield
    except DraftmeshError as error:
        if error.status == 400 and len(sources) > 1 and (problems := problems_of(sources)):
            raise all_unreadable(list(problems.values())) from None
        raise
