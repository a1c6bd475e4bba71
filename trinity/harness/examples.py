"""Solved practice cases, which a harness carries and its modules search."""

import re
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, lru_cache
from itertools import chain

import numpy as np
from pydantic import Field, JsonValue

from trinity.core.data import JsonObject, Record, digest

_NGRAM_CHARS = 4


class SolvedCase(Record):
    case: str
    #: The case's first observation.
    text: str
    #: The driver's reference answer, or else the last action of a won episode.
    answer: JsonValue
    #: The actions that led up to the answer.
    before: tuple[JsonValue, ...] = ()
    #: Whether it is a generated case, whose text and answer a model wrote.
    model_written: bool = Field(default=False, exclude_if=lambda written: not written)

    def shown(self) -> JsonObject:
        """Return the case as a module sees it."""
        return self.model_dump(mode="json", exclude={"case"})


class ExampleBank(Record):
    cases: tuple[SolvedCase, ...]

    @cached_property
    def id(self) -> str:
        return digest(self.as_json())

    @cached_property
    def case_ids(self) -> frozenset[str]:
        return frozenset(each.case for each in self.cases)

    @cached_property
    def _texts(self) -> tuple[str, ...]:
        return tuple(each.text for each in self.cases)

    def index(self) -> "TfIdfIndex":
        """Return the index of the cases' texts, which takes seconds to build for a large bank."""
        return _index_of(self._texts)

    def search(self, text: str, most: int, excluded: str | None = None) -> list[tuple[SolvedCase, float]]:
        """Return the cases that are most like `text` with their similarity, without the one whose id is `excluded`."""
        scores = self.index().similarities(text)
        best = [row for row in np.argsort(-scores, kind="stable")[: most + 1] if self.cases[row].case != excluded]
        return [(self.cases[row], float(scores[row])) for row in best[:most]]


class TfIdfIndex:
    """Cosine similarity over words and their character n-grams, which tolerate inflections and typos."""

    def __init__(self, texts: Sequence[str]) -> None:
        numbers: dict[str, int] = {}
        numbered = cache(lambda word: [numbers.setdefault(term, len(numbers)) for term in _terms(word)])
        counted = [_counted(chain.from_iterable(map(numbered, _words(text)))) for text in texts]
        frequencies = np.zeros(len(numbers), np.int64)
        for terms, _ in counted:
            frequencies[terms] += 1
        self._size, self._numbers, self._idf = len(texts), numbers, np.log((1 + len(texts)) / frequencies)
        # For the term numbered n, the texts that hold it and its weights there lie from starts[n] to starts[n + 1].
        self._starts = np.concatenate([[0], np.cumsum(frequencies)])
        self._rows, self._weights = np.empty(self._starts[-1], np.int32), np.empty(self._starts[-1])
        # Each text is written straight into its slots. Sorting all entries by term would take several copies of them.
        next_slot = self._starts.copy()
        for index, (terms, counts) in enumerate(counted):
            slots = next_slot[terms]
            self._rows[slots], self._weights[slots] = index, self._unit_vector(terms, counts)
            next_slot[terms] = slots + 1

    def similarities(self, text: str) -> np.ndarray:
        known = (self._numbers[term] for word in _words(text) for term in _terms(word) if term in self._numbers)
        terms, counts = _counted(known)
        starts, lengths = self._starts[terms], self._starts[terms + 1] - self._starts[terms]
        postings = np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        products = self._weights[postings] * np.repeat(self._unit_vector(terms, counts), lengths)
        return np.bincount(self._rows[postings], products, self._size).astype(float).round(4)

    def _unit_vector(self, terms: np.ndarray, counts: np.ndarray) -> np.ndarray:
        weights = (1 + np.log(counts)) * self._idf[terms]
        return np.asarray(weights / np.linalg.norm(weights))


# The cache is not on the bank, since a Dask worker gets a new copy of the bank with each episode.
_index_of = lru_cache(maxsize=8)(TfIdfIndex)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _terms(word: str) -> list[str]:
    spaced = f" {word} "
    return [spaced, *(spaced[at : at + _NGRAM_CHARS] for at in range(len(spaced) - _NGRAM_CHARS + 1))]


def _counted(terms: Iterable[int]) -> tuple[np.ndarray, np.ndarray]:
    """The distinct terms, and how often each occurs."""
    distinct, counts = np.unique(np.fromiter(terms, np.int32), return_counts=True)
    return distinct, counts.astype(np.int32)
