"""Finding the cases of a list that are the same question again: under another id, or retyped a little differently.

Cases from one template with different values are not repeats, and nor are cases with different answers.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import combinations
from threading import Lock
from typing import NamedTuple

from cachetools import LRUCache, cached

from trinity.core.data import JsonObject, canonical, clusters, digest, leaves
from trinity.core.text import column_name

#: A number, a run of letters, or a symbol. A sentence's punctuation is left out.
_TOKEN = re.compile(r"\d+(?:[.,]\d+)*|[^\W\d]+|[^\w\s.,!?;:'\"\u2018\u2019\u201c\u201d\u3001\u3002]")
#: Names of fields that number or date a row, and of those that may instead name what the case is about.
_ROW_FIELD = re.compile(
    r"(case|conversation|event|example|log|message|question|record|request|row|run|sample|session|ticket|trace)? ?"
    r"(id|uid|uuid|guid|index|idx|no|ref)|row|ticket|timestamp|(created|updated|logged|received)( ?at)?|unnamed: 0|"
)
_SUBJECT_FIELD = re.compile(r"(.* )?id|(user|customer|account|order)id|date|time|user|customer")
#: With fewer distinct cases left, the fields that were ignored must be what tells the cases apart.
_MIN_DISTINCT = 10
#: A near copy has up to `_MAX_EDITS` words added or mistyped. It is looked for among the cases that share one of its
#: `_RAREST` words. A word that more than `_MAX_SHARING` cases have belongs to a template, and is not used for that.
_MAX_EDITS, _RAREST, _MAX_SHARING = 3, 4, 20
_MIN_WORDS, _MIN_TYPO_CHARS, _TYPO_LIKENESS = 3, 4, 0.75
#: A longer text with no space is data, such as an image.
_MAX_WORD_CHARS = 200


class _Wording(NamedTuple):
    #: A hash of what has to agree exactly: the answer, numbers, symbols and data.
    exact: str
    words: tuple[str, ...]


def tokens_of(text: str) -> list[str]:
    """The words, numbers and symbols of a text, whatever its capitals, spacing and punctuation."""
    return _TOKEN.findall(unicodedata.normalize("NFKC", text).casefold())


# One `optimize` asks three times about the same cases, which takes seconds for a long list.
@cached(LRUCache(2), key=lambda cases, ignored=(), group=None: digest([cases, sorted(ignored), group]), lock=Lock())
def wording_hashes(
    cases: Sequence[JsonObject], ignored: Collection[str] = (), group: str | None = None
) -> list[list[str]]:
    """For each case, the hashes of all its wordings in the list. A case and its repeats get the same ones.

    The fields in `ignored` are not compared. Nor is the field `group`, unless each case has its own value there.
    """
    skipped = _bookkeeping_keys(cases, {*map(column_name, ignored)}, group and column_name(group))
    wordings = [_wording_of(case, skipped) for case in cases]
    distinct = [*dict.fromkeys(wordings)]
    first, names = clusters(distinct, _near_copies(distinct)), defaultdict(list)
    for wording in distinct:
        names[first[wording]].append(digest(wording)[:16])
    return [names[first[wording]] for wording in wordings]


def _bookkeeping_keys(cases: Sequence[JsonObject], ignored: set[str], group: str | None) -> set[str]:
    """The keys to ignore, such as ids and dates: they tell rows apart, but two rows may still be the same case."""
    keys = {key: column_name(key) for key in dict.fromkeys(key for case in cases for key in case)}
    for key in [key for key, name in keys.items() if name == group]:
        if len({canonical(case.get(key)) for case in cases}) == len(cases):
            del keys[key]
        else:
            ignored = ignored | {keys[key]}
    given = {key for key, name in keys.items() if name in ignored}
    of_rows = given | {key for key, name in keys.items() if _ROW_FIELD.fullmatch(name)}
    # Where the same words always have the same answer, it does not matter whom they are about.
    answered = "answer" in keys.values() and any(" " in str(each) for each in leaves({**cases[0]}))
    of_subjects = of_rows | {key for key, name in keys.items() if answered and _SUBJECT_FIELD.fullmatch(name)}
    for skipped in (of_subjects, of_rows):
        left = (canonical([value for key, value in case.items() if key not in skipped]) for case in cases)
        if skipped != given and len({*left}) >= _MIN_DISTINCT:
            return skipped
    return given


def _wording_of(case: JsonObject, skipped: set[str]) -> _Wording:
    exact: list[object] = []
    words: list[str] = []
    for key in sorted(case.keys() - skipped):
        for value in leaves(case[key]):
            is_text = isinstance(value, str) and (len(value) <= _MAX_WORD_CHARS or " " in value)
            tokens = tokens_of(str(value)) if is_text and column_name(key) != "answer" else None
            exact.append(str(value) if tokens is None else [each for each in tokens if not each.isalpha()])
            words += tokens or ()
    return _Wording(digest(exact), tuple(words))


def _near_copies(wordings: Sequence[_Wording]) -> Iterator[tuple[_Wording, _Wording]]:
    blocks = defaultdict(list)
    for wording in wordings:
        blocks[wording.exact].append(wording)
    for block in (block for block in blocks.values() if len(block) > 1):
        vocabularies = [{*each.words} for each in block]
        spread, sharing = Counter(word for own in vocabularies for word in own), defaultdict(list)
        for place, own in enumerate(vocabularies):
            shared = sorted((spread[word], word) for word in own if 1 < spread[word] <= _MAX_SHARING)
            for _, word in shared[:_RAREST]:
                sharing[word].append(place)
        for one, other in {pair for places in sharing.values() for pair in combinations(places, 2)}:
            is_close = len(vocabularies[one] ^ vocabularies[other]) <= 2 * _MAX_EDITS
            if is_close and _is_retyped(block[one].words, block[other].words):
                yield block[one], block[other]


def _is_retyped(one: Sequence[str], other: Sequence[str]) -> bool:
    """Whether two texts differ only by a few added words, such as a greeting, and by typing errors."""
    if (shorter := min(len(one), len(other))) < _MIN_WORDS:
        return False
    edits = 0
    for kind, start, end, other_start, other_end in SequenceMatcher(None, one, other, autojunk=False).get_opcodes():
        mine, theirs = "".join(one[start:end]), "".join(other[other_start:other_end])
        if kind == "replace" and not _is_typo(mine, theirs):
            return False
        edits += 0 if kind == "equal" else max(end - start, other_end - other_start)
    return edits <= min(_MAX_EDITS, shorter * 2 // 3)


def _is_typo(one: str, other: str) -> bool:
    is_long = max(len(one), len(other)) >= _MIN_TYPO_CHARS
    return one == other or (is_long and SequenceMatcher(None, one, other).ratio() >= _TYPO_LIKENESS)
