"""Names the type of a file that is not text, from its first bytes, so that an error can say what went wrong."""

import re

TYPES_TAKEN = "plain text, JSON, JSON Lines, CSV, TSV, Parquet, HTML, PDF, RTF or Word's .docx"

_COMPRESSED = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bzip2>BZh[1-9]1AY&SY)|(?P<xz>\xfd7zXZ\0)|(?P<zstd>\x28\xb5\x2f\xfd)"
    rb"|(?P<lz4>\x04\x22\x4d\x18)|(?P<compress>\x1f\x9d)|(?P<zip>PK\x03\x04)"
)
_FIRST_IN_ZIP = rb"PK\x03\x04.{26}"
"""Matches up to the name of a zip archive's first member."""
_SIGNATURES = {
    "an old Office file, such as .doc or .xls": rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1",
    "an OpenDocument file": _FIRST_IN_ZIP + rb"mimetypeapplication/vnd\.oasis\.opendocument",
    "an EPUB book": _FIRST_IN_ZIP + rb"mimetypeapplication/epub",
    "an Office file, such as .xlsx or .pptx": _FIRST_IN_ZIP + rb"(\[Content_Types]\.xml|(_rels|docProps|xl|ppt|word)/)",
    "an image": rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP|II\*\0|MM\0\*",
}


def compression_of(head: bytes) -> str | None:
    """Names the program that compressed a file."""
    return found.lastgroup if (found := _COMPRESSED.match(head)) else None


def binary_type_of(head: bytes) -> str | None:
    """Describes a binary file that people take for a document. Text may start alike, so ask only once it has failed."""
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, head, re.DOTALL)), None)
