from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.shared.pdf import pdf_pages
from tests.harness.documents import SCAN, pdf_of

PRODUCED = Path(__file__).parents[1] / "services/ingest/produced"


def test_each_page_has_its_text_in_any_thread():
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(pdf_pages, [pdf_of(["one"], [SCAN], ["three"])] * 40))
    assert results == [["one", "", "three"]] * 40
    with pytest.raises(DraftmeshError, match="damaged"):
        pdf_pages(b"%PDF-1.7 cut")


def test_chromiums_wrapped_paragraphs_are_those_of_its_page():
    source = (PRODUCED / "wrapped.html").read_text(encoding="utf-8").replace("&shy;", "")
    paragraphs = [part.split("</p>")[0].partition(">")[2] for part in source.split("<p")[1:5]]
    [page] = pdf_pages((PRODUCED / "wrapped.pdf").read_bytes())
    assert page.split("\n")[:4] == paragraphs


@pytest.mark.parametrize(
    ("lines", "elsewhere", "words"),
    [
        (["a well-", "known fact"], "", ["well-known"]),
        (["an inter-", "national fact"], "international", ["international"]),
        # One word is known to be split, so the program that made this file splits words.
        (["an inter-", "national docu-", "ment"], "international", ["international", "document"]),
        (["an inter-", "national well-", "known"], "international, well, known", ["international", "well-known"]),
        (["an inter-", "national anti-", "Soviet"], "international", ["international", "anti-Soviet"]),
        (["an inter-", "national co-", "op"], "international co-op coop", ["international", "co-op"]),
        (["the years of which we speak here are 2020-", "2021"], "", ["2020-2021"]),
    ],
)
def test_a_hyphen_at_a_lines_end_stays_unless_it_splits_a_word(lines, elsewhere, words):
    assert set(words) <= set(pdf_pages(pdf_of(lines, [elsewhere]))[0].split())
