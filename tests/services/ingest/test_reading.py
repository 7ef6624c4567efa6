import csv
import gzip
import io
import json
import random
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest import sources
from draftmesh.services.ingest.documents import read_documents
from draftmesh.services.ingest.finding import find_sources
from draftmesh.services.ingest.records import read_records
from draftmesh.services.ingest.sources import InputSettings
from tests.harness.usage import traced, traced_number

TEXTS = ['Café, "one"; two', "  two\nlines\t🚀", "a\u2028b\x0c\\n"]


def read(path, content, **settings):
    path.write_bytes(content)
    progress = []
    found = find_sources([path], InputSettings(**settings))
    documents = ["".join(document) for document in read_documents(found, progress.append)]
    assert sum(progress) == len(content) == found[0].stored_bytes
    return [document for document in documents if document]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n\n" for record in records)


def table(rows, delimiter=","):
    csv.writer(file := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    return file.getvalue()


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


def chat(*answers):
    return [
        {"role": role, "content": text} for answer in answers for role, text in [("user", "q"), ("assistant", answer)]
    ]


ROWS = [["id", "text"], *enumerate(TEXTS)]
FILES = {
    "strings.JSONL": lines(TEXTS),
    "objects.ndjson": lines({"score": float("nan"), "text": text} for text in TEXTS),
    "joined.jsonl": "\ufeff".join(lines([text]) for text in TEXTS),
    "chat.jsonl": lines(
        [
            {"messages": chat(TEXTS[0], None, TEXTS[1])},
            {"messages": chat([{"type": "text", "text": TEXTS[2][:1]}, {"type": "image_url"}, {"text": TEXTS[2][1:]}])},
        ]
    ),
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "lines.json": lines(TEXTS),
    "commas.CSV": table(ROWS),
    "spreadsheet.csv": "sep=;\nAnswers, all;\n;\n" + table([["id", " Text"], *ROWS[1:], ["", ""], []], ";"),
    "one-column.csv": table(row[1:] for row in ROWS),
    "tabs.tsv": table(ROWS, "\t"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_documents_however_it_is_saved(tmp_path, name):
    for bom in ("", "\ufeff"):
        for end in ("\n", "\r\n", "\r"):
            text = bom + FILES[name].replace("\n", end)
            assert read(tmp_path / name, text.encode()) == TEXTS
    data = text.encode()
    assert read(tmp_path / f"{name}.GZ", gzip.compress(data[:9]) + gzip.compress(data[9:])) == TEXTS
    assert read(tmp_path / f"{name}.gz", data) == TEXTS
    assert read(tmp_path / name, FILES[name].encode("utf-16"), encoding="utf-16") == TEXTS


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_text_file_is_one_document(tmp_path, end):
    assert read(tmp_path / "long.md", ("\ufeff" + f"é{end}" * 50_000).encode()) == ["é\n" * 50_000]
    assert read(tmp_path / "a.json", f"“é”{end}".encode("cp1252"), encoding="cp1252", input_format="text") == ["“é”\n"]


def test_a_field_picks_the_key_or_column(tmp_path):
    assert read(tmp_path / "a.jsonl", lines([{"text": "no", "turns": chat("a")}]).encode(), field="turns") == ["a"]
    assert read(tmp_path / "a.csv", b'text, body\nno, "a, b"\n', field="body") == ["a, b"]
    assert read(tmp_path / "a.parquet", parquet(text=["no"] * 4, body=[None, *TEXTS]), field="body") == TEXTS
    assert read(tmp_path / "a.parquet", parquet(messages=[chat(*TEXTS)])) == TEXTS


@pytest.mark.parametrize("seed", range(20))
def test_json_records_and_their_lines_do_not_depend_on_the_blocks(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(sources, "BLOCK_CHARS", rng.randint(2, 20))
    atoms = [*TEXTS, "🚀" * 9, "", None, False, -1.5e-9, float("-inf"), [[]], {}]
    values = [{"a": rng.choices(atoms, k=rng.randrange(5))} for _ in range(30)]
    in_array = rng.random() < 0.5
    text, expected = "[" * in_array, []
    for value in values:
        text += "," * (in_array and bool(expected)) + rng.choice(["", " ", "\n", "\n\n\t"])
        expected.append((text.count("\n") + 1, value))
        text += json.dumps(value, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)
    (path := tmp_path / "a.json").write_text(text + "]" * in_array)
    assert list(read_records(find_sources([path])[0], ["a"])) == expected


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (b"{", "not valid JSON"),
        (b"// note", "'// note'"),
        (b'"open', "the end of the line, line 20001"),
        (b'["a" "b"]', "expecting ','"),
        (b'{"body": "a"}', "no 'text'; name a key with --field: 'body'"),
        (b'{"text": null}', "not null"),
        (b"7", "not 7"),
        (b'{"messages": [{"content": "a"}]}', "`role`"),
        (b'"\\ud800"', "half of a character"),
        (b'{"x":' + b"[" * 100_000, "nested too deeply"),
        (b'"caf\xe9"', "not UTF-8.*--encoding"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_record_is_named_by_file_and_line(tmp_path, row, problem):
    with pytest.raises(DraftmeshError, match=f"rows.jsonl, line 20001: .*{problem}"):
        read(tmp_path / "rows.jsonl", b'"fine"\n\n' * 10_000 + row + b'\n"fine"\n')


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.txt", b"line\n" * 50_000 + b"caf\xe9", "a.txt, line 50001: this is not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "a.txt, line 1: this is not UTF-8"),
        ("a.json", b'[\n"a",\n"b"', "a.json, line 3: this is not valid JSON"),
        ("a.json", b'[\n"a",\n', "a.json, line 3: this is not valid JSON"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,c, d\n', "a.csv, line 4: the row has more cells"),
        ("a.csv", b"id,text\n1\n", "a.csv, line 2: the row has only 1 of"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "a.csv, line 2: the quotes"),
        ("a.csv", b"kind,body\ntext,a\n", "no column 'text'; name one with --field: 'kind', 'body'"),
        ("a.csv", b"text,text\na,b\n", "2 columns named 'text'"),
        ("a.parquet", parquet(body=["a"]), "no column 'text'.*'body'"),
        ("a.parquet", parquet(text=[None, 1]), "a.parquet, row 2: .*not 1"),
        ("a.parquet", parquet(text=TEXTS)[:-9], "Cannot read .*a.parquet"),
        ("a.txt.gz", gzip.compress(b"text" * 99)[:-9], "Cannot read .*a.txt.gz: compressed file ended"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value[:20],
)
def test_a_bad_file_gets_one_sentence(tmp_path, name, content, problem):
    with pytest.raises(DraftmeshError, match=problem):
        read(tmp_path / name, content)


def test_an_array_is_streamed(tmp_path):
    (path := tmp_path / "array.json").write_text(json.dumps(["word " * 200] * 4000))
    count, peak = traced(lambda: sum(1 for _ in read_documents(find_sources([path]))))
    assert count == 4000
    assert peak < 1e6


def test_a_long_string_is_freed_as_it_is_read(tmp_path):
    (path := tmp_path / "string.jsonl").write_text(json.dumps("🚀" + "word " * 800_000, ensure_ascii=False))
    found = find_sources([path])

    def held():
        return [tracemalloc.get_traced_memory()[0] for text in read_documents(found) for _ in text]

    held()  # This imports the reader.
    assert traced_number(lambda: held()[0]) < 5e6
    assert traced_number(lambda: held()[-1]) < 1e6
