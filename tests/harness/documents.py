"""Small files of other programs' formats."""

from io import BytesIO

import matplotlib
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

SCAN = object()


def pdf_of(*pages):
    """Each page is a list of lines. The line `SCAN` stands for a picture that fills the page."""
    with matplotlib.rc_context({"pdf.fonttype": 42}), PdfPages(content := BytesIO()) as document:
        for lines in pages:
            figure = Figure()
            for number, line in enumerate(lines):
                if line is SCAN:
                    figure.add_axes((0, 0, 1, 1)).imshow(
                        [[0, 1], [1, 0]], aspect="auto", interpolation="none"
                    ).axes.axis("off")
                else:
                    figure.text(0.1, 0.9 - number / 20, line)
            document.savefig(figure)
    return content.getvalue()
