"""A file of a type that no corpus takes is named for what it is."""

import zipfile
from io import BytesIO
from pathlib import Path

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.sources import Source, text_blocks


def zipped(name, content):
    with zipfile.ZipFile(buffer := BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


def read(path, content):
    path.write_bytes(content)
    return "".join(text_blocks(Source(str(path), "text", "The upload", len(content), is_upload=True), lambda _: None))


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (bytes.fromhex("d0cf11e0a1b11ae1") + bytes(504), "is an old Office file"),
        (zipped("mimetype", "application/vnd.oasis.opendocument.text"), "is an OpenDocument file"),
        (zipped("[Content_Types].xml", "<Types/>"), "is an Office file"),
        ((Path(__file__).parent / "produced/guide.docx").read_bytes(), "is an Office file"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is an image"),
        (b"\x7fELF\2\1\1\0", "not UTF-8 text"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_the_error_lists_the_types_that_are_taken(tmp_path, content, problem):
    with pytest.raises(DraftmeshError, match=f"{problem}.*A corpus takes plain text, .*PDF"):
        read(tmp_path / "upload", content)


def test_an_archive_is_to_be_unpacked(tmp_path):
    with pytest.raises(DraftmeshError, match="compressed with zip; unpack it"):
        read(tmp_path / "upload", zipped("notes.txt", "text"))


def test_text_that_starts_like_an_image_is_text(tmp_path):
    assert read(tmp_path / "upload", b"GIF89a is a format.") == "GIF89a is a format."
