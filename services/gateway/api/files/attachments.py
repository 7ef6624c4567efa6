"""The files that a message may carry, in the terms of no API."""

from typing import NamedTuple

_TEXT_ONLY = "this model reads only text"


class TextFile(NamedTuple):
    name: str
    text: str

    def for_prompt(self, max_chars: int) -> str:
        text = self.text
        if len(text) > max_chars:
            text = f"{text[:max_chars]}\n[The rest of the file was left out, because it is too long.]"
        title = f"<title>{self.name}</title>\n" if self.name else ""
        return f"<document>\n{title}{text}\n</document>"


class EncodedFile(NamedTuple):
    name: str
    media_type: str
    """It is empty if the client gave none."""
    base64: str

    @classmethod
    def of(cls, name: str, data: str) -> "EncodedFile":
        """`data` is a data URL, or base64 alone."""
        if not data.startswith("data:"):
            return cls(name, "", data)
        header, _, base64 = data.removeprefix("data:").partition(",")
        return cls(name, header.partition(";")[0], base64)


class Unreadable(NamedTuple):
    """Something that the model cannot be shown. Both fields are phrases for a sentence."""

    what: str
    reason: str = _TEXT_ONLY

    def for_prompt(self) -> str:
        return f"[{self.what[0].upper()}{self.what[1:]} was left out here, because {self.reason}.]"


Piece = str | TextFile | EncodedFile | Unreadable
"""One part of a message's content."""

IMAGE, AUDIO, VIDEO = Unreadable("an image"), Unreadable("a sound recording"), Unreadable("a video")


def named_file(name: str) -> str:
    return f"the file {name!r:.200}" if name else "a file"


def remote_file(name: str) -> Unreadable:
    return Unreadable(named_file(name), "this server neither fetches URLs nor keeps uploaded files")


def unknown_part(kind: str) -> Unreadable:
    return Unreadable(f"a part of the type `{kind}`")
