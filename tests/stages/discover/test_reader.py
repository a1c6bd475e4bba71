import io
import tracemalloc

import pypdf
import pytest

from tests.support.pdfs import column, pdf
from tests.support.projects import CLEAN_UP, LOOP
from trinity.stages.discover.documents.extract import read_pdf
from trinity.stages.discover.documents.passages import locate
from trinity.stages.discover.documents.reader import Document, TextReader, Unreadable

LEFT = [
    "The agent must \ufb01nd the red ball in a navi-",
    "gation task of \ufb01ve rooms, and each room",
    "holds a key that opens one of the doors.",
    "It sees only the cells in front of it, and",
    "it is told the mission in plain words.",
]
RIGHT = [
    "An episode ends after sixty steps, or as",
    "soon as the ball is picked up. The re-",
    "ward is one for success and zero for fail-",
    "ure, and nothing is paid on the way there.",
    "All levels are made from a single seed.",
]
QUOTES = [
    "must find the red ball in a navigation task of five rooms, and each room holds a key",
    "The reward is one for success and zero for failure",
    "the mission in plain words. An episode ends",
]
TITLE = [(50, 0, "A title that is long enough to run across both of the two columns that stand on this page")]
BY_COLUMN = TITLE + column(LEFT, 50, 2) + column(RIGHT, 320, 2)


@pytest.fixture(scope="module")
def read():
    reader = TextReader(pdf_pages=3)
    CLEAN_UP.append(reader.aclose)
    return lambda data, label="application/pdf": LOOP.run(reader.read(Document(data=data, label=label, place="p")))


@pytest.mark.parametrize("page", [BY_COLUMN, sorted(BY_COLUMN, key=lambda each: each[1])], ids=["by column", "by row"])
def test_true_quotes_survive_two_columns_in_either_order_of_drawing(read, page):
    text = read(pdf(page)).text
    assert "\ufb01" in text and [quote for quote in QUOTES if not locate(quote, text)] == []
    assert not locate("each room soon as the ball is picked up", text)


def test_the_rows_of_a_table_stay_whole(read):
    cells = [
        (50 + 120 * x, row, f"{word} {row}") for row in range(12) for x, word in enumerate(["task", "steps", "won"])
    ]
    assert locate("task 3 steps 3 won 3", read(pdf(cells)).text)


def test_a_pdf_that_only_restricts_editing_is_read(read):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(pdf(BY_COLUMN)))
    writer.encrypt(user_password="", owner_password="owner", algorithm="AES-128")
    writer.write(file := io.BytesIO())
    assert locate(QUOTES[0], read(file.getvalue()).text)


@pytest.mark.parametrize(
    ("data", "label", "problem"),
    [
        (pdf([], [(50, 0, "2")], picture=20), "application/pdf", "is a scanned PDF"),
        (pdf(BY_COLUMN, password="secret"), "application/pdf", "is an encrypted PDF"),
        (pdf(BY_COLUMN)[:2000], "application/pdf", "damaged"),
        (b"PK\x03\x04\x00\x00 a zip", "application/pdf", "is not PDF, HTML or text"),
        (b"\x89PNG\r\n\x1a\n\x00\x00", "text/html", "is not PDF, HTML or text"),
        (b" \n", "text/plain", "holds no text"),
    ],
    ids=["scanned", "encrypted", "truncated", "zip", "picture", "blank"],
)
def test_a_file_that_cannot_be_used_is_named_for_what_it_is(read, data, label, problem):
    with pytest.raises(Unreadable, match=problem):
        read(data, label)


@pytest.mark.parametrize(
    ("data", "label", "kind"),
    [
        (pdf(column(["The caf\xe9 opens at nine, and it closes when the last guest leaves."])), "text/html", "pdf"),
        (
            b"<html><body><p>The caf&eacute; opens at nine</p><script>x()</script></body></html>",
            "application/pdf",
            "html",
        ),
        ("The caf\xe9 opens at nine".encode("utf-16"), "text/plain", "text"),
        ("The caf\xe9 opens at nine".encode("latin-1"), "text/plain; charset=iso-8859-1", "text"),
    ],
    ids=["pdf", "html", "utf-16", "latin-1"],
)
def test_a_file_is_read_as_what_it_is(read, data, label, kind):
    found = read(data, label)
    assert (found.kind, found.text[:22], "x()" in found.text) == (kind, "The caf\xe9 opens at nine", False)


def test_pages_beyond_the_limit_are_named(read):
    assert read(pdf(*[BY_COLUMN] * 5)).note == "only the first 3 of its 5 pages were read"


def test_a_reader_that_hangs_is_replaced(read, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Unreadable, match="no answer"):
        patch.setattr("trinity.stages.discover.documents.reader.SECONDS", 0)
        read(b"first", "text/plain")
    assert read(b"second", "text/plain").text == "second"


def test_a_long_pdf_is_not_held_in_memory(tmp_path):
    pages = [[(50, 0, f"This is page {number} of a long and heavy report on cards.")] for number in range(1, 121)]
    (file := tmp_path / "long.pdf").write_bytes(pdf(*pages, picture=400))
    tracemalloc.start()
    text, _ = read_pdf(file, 1000, 1_000_000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "page 120 of" in text.split("\f")[119] and peak < file.stat().st_size / 2
