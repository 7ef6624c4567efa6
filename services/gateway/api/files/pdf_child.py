"""The process that extracts one PDF's text, so that a crash or an endless loop in PDFium spares the gateway.

Its arguments are the limits on CPU seconds and on characters. It reads the PDF from stdin and writes UTF-8 to stdout.
The text is empty if no page has any.
"""

import resource
import sys
from contextlib import suppress
from itertools import groupby

from draftmesh.errors import DraftmeshError
from draftmesh.shared.pdf import pdf_pages

DAMAGED_STATUS = 3
"""The exit status for a PDF that PDFium refuses to open."""
_MAX_MEMORY_BYTES = 1 << 30


def _joined(pages: list[str]) -> str:
    """Names the pages that have no text, so that the model knows what it has not seen."""
    parts: list[str] = []
    for has_text, run in groupby(enumerate(pages, 1), lambda page: bool(page[1])):
        numbers, texts = zip(*run, strict=True)
        if has_text:
            parts += texts
        elif len(numbers) == 1:
            parts.append(f"[Page {numbers[0]} has no text. It may be a scan.]")
        else:
            parts.append(f"[Pages {numbers[0]} to {numbers[-1]} have no text. They may be scans.]")
    return "\n\n".join(parts) if any(pages) else ""


def _main() -> None:
    max_cpu_s, max_chars = map(int, sys.argv[1:])
    # A limit on CPU time, unlike a timeout, gives a PDF the same outcome on a busy machine as on an idle one.
    limits = {resource.RLIMIT_CPU: max_cpu_s, resource.RLIMIT_DATA: _MAX_MEMORY_BYTES, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        with suppress(ValueError, OSError):  # The process may have inherited a lower limit.
            resource.setrlimit(kind, (limit, limit))
    try:
        text = _joined(pdf_pages(sys.stdin.buffer.read()))
    except DraftmeshError:
        sys.exit(DAMAGED_STATUS)
    sys.stdout.buffer.write(text[:max_chars].encode(errors="replace"))


if __name__ == "__main__":
    _main()
