"""Solved practice cases, which a harness carries and its modules search."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from pydantic import Field, JsonValue

from trinity.core.data import JsonObject, Record, digest

_GRAM = 4
_INDEXES_KEPT = 8


class SolvedCase(Record):
    case: str
    #: Its first observation.
    text: str
    #: The driver's reference answer, or else the last action of a won episode.
    answer: JsonValue
    #: The actions before that one.
    before: tuple[JsonValue, ...] = ()
    #: It is a generated case, whose text and answer a model wrote.
    model_written: bool = Field(default=False, exclude_if=lambda written: not written)

    def shown(self) -> JsonObject:
        """As a module sees it."""
        return self.model_dump(mode="json", exclude={"case"})


class ExampleBank(Record):
    cases: tuple[SolvedCase, ...]

    @cached_property
    def id(self) -> str:
        return digest(self.as_json())

    @cached_property
    def case_ids(self) -> frozenset[str]:
        return frozenset(each.case for each in self.cases)

    def search(self, text: str, most: int, excluded: str | None = None) -> list[tuple[SolvedCase, float]]:
        """Return the cases that are most like `text` with their similarity, without the one whose id is `excluded`."""
        # A Dask worker gets a new copy of the bank with each episode.
        if self.id not in _indexes:
            if len(_indexes) >= _INDEXES_KEPT:
                _indexes.clear()
            _indexes[self.id] = TfIdfIndex([each.text for each in self.cases])
        scores = _indexes[self.id].similarities(text)
        best = [place for place in np.argsort(-scores, kind="stable")[: most + 1] if self.cases[place].case != excluded]
        return [(self.cases[place], float(scores[place])) for place in best[:most]]


class TfIdfIndex:
    """Cosine similarity over words and their character n-grams, which tolerate inflections and typos."""

    def __init__(self, texts: Sequence[str]) -> None:
        counts = [*map(_terms, texts)]
        spread = Counter(term for terms in counts for term in terms)
        self._size, self._rarity = len(texts), {term: math.log((1 + len(texts)) / n) for term, n in spread.items()}
        postings = defaultdict(list)
        for place, terms in enumerate(counts):
            for term, weight in self._unit_vector(terms).items():
                postings[term].append((place, weight))
        self._postings = {term: [*map(np.array, zip(*pairs, strict=True))] for term, pairs in postings.items()}

    def similarities(self, text: str) -> np.ndarray:
        scores = np.zeros(self._size)
        for term, weight in self._unit_vector(_terms(text)).items():
            places, weights = self._postings[term]
            scores[places] += weight * weights
        return scores.round(4)

    def _unit_vector(self, terms: Counter[str]) -> dict[str, float]:
        weights = {term: (1 + math.log(n)) * self._rarity[term] for term, n in terms.items() if term in self._rarity}
        length = math.hypot(*weights.values())
        return {term: weight / length for term, weight in weights.items()}


_indexes: dict[str, TfIdfIndex] = {}


def _terms(text: str) -> Counter[str]:
    words = [f" {word} " for word in re.findall(r"\w+", text.casefold())]
    return Counter([*words, *(word[at : at + _GRAM] for word in words for at in range(len(word) - _GRAM + 1))])
