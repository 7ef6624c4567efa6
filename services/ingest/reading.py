"""Input as people have it: paths become sources, and sources become documents or records."""

from draftmesh.services.ingest.documents import Document, read_documents
from draftmesh.services.ingest.finding import find_sources
from draftmesh.services.ingest.records import Record, read_records
from draftmesh.services.ingest.sources import Format, InputSettings, Progress, Source

__all__ = [
    "Document",
    "Format",
    "InputSettings",
    "Progress",
    "Record",
    "Source",
    "find_sources",
    "read_documents",
    "read_records",
]
