"""Cutting a text into passages that fit a prompt, ranking them for a query, and finding a quote in one."""

import itertools
import re
import sqlite3
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple, TypeVar

T = TypeVar("T")

#: Where a text may be cut, from the best place to the worst.
_CUTS = [
    *(re.compile(rf"^(?=#{{{depth}}} )", re.MULTILINE) for depth in (1, 2, 3, 4)),
    *map(re.compile, (r"\f", r"\n\s*\n", r"[.!?]\s+", r"\n", r"\s")),
]
_CAMEL = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_MOST_WORDS = 60


class Passage(NamedTuple):
    #: Identifies the text that the passage is part of.
    source: str
    place: str
    start: int
    #: The page on which it starts.
    page: int
    text: str

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def passages_of(source: str, place: str, text: str, most: int) -> Iterator[Passage]:
    """Cut a text into passages of at most `most` characters, which together make up the whole text."""
    start, page = 0, 1
    for piece in _pieces(text, most, 0):
        yield Passage(source, place, start, page, piece)
        start, page = start + len(piece), page + piece.count("\f")


def _pieces(text: str, most: int, level: int) -> Iterator[str]:
    """Cut the text at `_CUTS[level]`, join parts while they fit, and cut those that are too long at the next level."""
    if len(text) <= most or level == len(_CUTS):
        yield from (text[at : at + most] for at in range(0, len(text), most))
        return
    held = ""
    for start, end in itertools.pairwise([0, *(cut.end() for cut in _CUTS[level].finditer(text)), len(text)]):
        part = text[start:end]
        if len(held) + len(part) <= most:
            held += part
        elif len(part) <= most or len(held) > most // 4:
            yield held
            *whole, held = _pieces(part, most, level + 1)
            yield from whole
        else:
            # A heading stays with the start of its section.
            *whole, held = _pieces(held + part, most, level + 1)
            yield from whole
    if held:
        yield held


def joined(passages: Iterable[Passage]) -> list[Passage]:
    """Merge adjacent passages, so that a quote may span a cut. Each result takes its earliest part's position."""
    rank = {passage: number for number, passage in enumerate(dict.fromkeys(passages))}
    whole: list[tuple[int, Passage]] = []
    for passage in sorted(rank):
        if whole and (last := whole[-1][1]).source == passage.source and last.end == passage.start:
            whole[-1] = min(whole[-1][0], rank[passage]), last._replace(text=last.text + passage.text)
        else:
            whole.append((rank[passage], passage))
    return [passage for _, passage in sorted(whole)]


def packed(items: Iterable[T], size: Callable[[T], int], most: int) -> list[list[T]]:
    """Divide the items, in order, into lists whose sizes sum to at most `most`. A larger item stands alone."""
    packs: list[list[T]] = []
    for item in items:
        if not packs or sum(map(size, packs[-1])) + size(item) > most:
            packs.append([])
        packs[-1].append(item)
    return packs


def _searchable(text: str) -> str:
    """Undo ligatures and hyphenation, and append the separate words of camel-case names such as GoToObj."""
    text = re.sub(r"(?<=\w)[-\xad]\n(?=[a-z])", "", unicodedata.normalize("NFKC", text))
    return " ".join([text, *(_CAMEL.sub(" ", word) for word in re.findall(r"\w+", text) if _CAMEL.search(word))])


class PassageIndex:
    """A BM25 index of passages. It is kept in a temporary file, so memory does not limit its size."""

    def __init__(self) -> None:
        self._table = sqlite3.connect("")
        columns = ", ".join(f"{name} UNINDEXED" for name in Passage._fields)
        self._table.execute(
            f"CREATE VIRTUAL TABLE passages USING fts5({columns}, words, tokenize = 'porter unicode61')"
        )

    def add(self, passages: Iterable[Passage]) -> None:
        rows = ((*each, _searchable(each.text)) for each in passages)
        self._table.executemany("INSERT INTO passages VALUES (?, ?, ?, ?, ?, ?)", rows)

    def ranked(self, query: str, sources: Collection[str] | None = None) -> Iterator[Passage]:
        """Return the passages that hold any of the query's words, best first."""
        words = [*dict.fromkeys(re.findall(r"[^\W_]+", _searchable(query).lower()))][:_MOST_WORDS]
        found = f"SELECT {', '.join(Passage._fields)} FROM passages WHERE words MATCH ? ORDER BY rank, source, start"
        rows = self._table.execute(found, [" OR ".join(f'"{word}"' for word in words)]) if words else ()
        return (passage for passage in map(Passage._make, rows) if sources is None or passage.source in sources)

    def sources(self, query: str, most: int) -> tuple[str, ...]:
        """Return up to `most` sources, in the order of their best passages for the query."""
        found: dict[str, None] = {}
        for passage in self.ranked(query):
            found[passage.source] = None
            if len(found) == most:
                break
        return tuple(found)

    def whole(self, source: str) -> list[Passage]:
        found = f"SELECT {', '.join(Passage._fields)} FROM passages WHERE source = ? ORDER BY start"
        return [*map(Passage._make, self._table.execute(found, [source]))]

    def around(self, passage: Passage) -> list[Passage]:
        """Return the next passage and the previous one, where they exist."""
        near = "source = ? AND (start = ? OR start + length(text) = ?)"
        found = f"SELECT {', '.join(Passage._fields)} FROM passages WHERE {near} ORDER BY start DESC"
        return [*map(Passage._make, self._table.execute(found, [passage.source, passage.end, passage.start]))]


#: Quotation marks and dashes that count as the same.
_SAME = str.maketrans(
    dict.fromkeys('\u2018\u2019\u201a\u201c\u201d\u201e\u2032`"', "'")
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
)
#: A hyphen that joins or breaks a word, and Markdown's bold. A minus sign is neither.
_LAYOUT = re.compile(r"(?<=[^\W\d_]{2})[-\u2010\u2011](?=\s*[^\W\d_]{2})|(?<=[\ufb00-\ufb06])-|-(?=\s*[\ufb00-\ufb06])")
_BOLD = re.compile(r"(?<![\w)])\*\*(?=\S)|(?<=\S)\*\*(?![\w(])")


def _normalise(text: str) -> tuple[str, list[int]]:
    """Return `text` without its typesetting, and the index in `text` of each character that is left."""
    dropped = {at for mark in (_LAYOUT, _BOLD) for found in mark.finditer(text) for at in range(*found.span())}
    kept: list[str] = []
    places: list[int] = []
    for at, character in enumerate(text):
        if character.isspace() and kept and kept[-1].isdigit() and text[at + 1 : at + 2].isdigit():
            parts = " "  # "1 2" is not "12".
        elif at in dropped or character.isspace() or unicodedata.category(character) == "Cf":
            continue
        else:
            # A superscript digit must stay different from the plain one.
            form = "NFD" if unicodedata.category(character) == "No" else "NFKD"
            parts = unicodedata.normalize(form, character.translate(_SAME)).casefold()  # type: ignore[arg-type]
        kept += parts
        places += [at] * len(parts)
    return "".join(kept), places


def locate(quote: str, text: str) -> tuple[int, int] | None:
    """Return the first span of whole words in `text` that matches `quote`.

    Typesetting may differ between the two, but words, numbers and signs may not.
    """
    wanted, (body, places) = _normalise(quote)[0], _normalise(text)
    at = body.find(wanted) if wanted else -1
    while at >= 0:
        start, end = places[at], places[at + len(wanted) - 1] + 1
        if not _inside_word(text, start) and not _inside_word(text, end):
            return start, end
        at = body.find(wanted, at + 1)
    return None


def _inside_word(text: str, at: int) -> bool:
    """Whether a cut at `at` would split a word or a number. Scripts without spaces may be cut anywhere."""
    before, after = text[max(at - 8, 0) : at], text[at : at + 8]
    if re.search(r"[^\W\d_][-\xad]\s*\n\s*\Z", before) or re.match(r"[-\xad]\s*\n\s*[^\W\d_]", after):
        return True
    if re.search(r"\d\|[.,]\d|(\d[.,]|(?<!\w)[-\u2212])\|\d", f"{before[-2:]}|{after[:2]}"):
        return True  # It would lose a number's sign, or part of its digits.
    pair = before[-1:] + after[:1]
    return len(pair) == 2 and pair.isalnum() and unicodedata.east_asian_width(pair[0]) != "W"
