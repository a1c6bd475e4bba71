"""A system prompt as fixed text and variable parts, learnt from samples."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import cached_property, reduce
from typing import Self

from trinity.core.data import Record
from trinity.core.text import MOMENT

#: How a template's text shows a variable part.
VARIABLE = re.compile(r"\{\{variable \d+\}\}")
#: A variable part before it has its number.
_SLOT = "\0"
#: A line, or one sentence of a line, with the white space after it.
_SENTENCE = re.compile(r"(?=\S)(?:[^\n.!?。]+|[.!?](?!\s))*+[.!?。]?\s*")
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_TOKEN = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+(?:[-'.@/][^\W{_UNSPACED}]+)*|\s+|.")
_MOST_COMPARISONS = 40_000


class Template(Record):
    """The text that an agent's prompts share, with `{{variable 1}}` and so on where they differ.

    A variable part may be a few words or many lines. Dates and times are shown as they were, and match any others.
    """

    text: str

    @classmethod
    def of(cls, prompts: Iterable[str]) -> Self:
        """Learn the template of these prompts. It matches every one of them."""
        samples = [_sentences(prompt.replace(_SLOT, " ")) for prompt in dict.fromkeys(prompts)] or [[]]
        shared = set.intersection(*({*map(_key, sample)} for sample in samples))
        merged = reduce(lambda known, sample: _merge(known, sample, shared), samples)
        text, numbers = "".join(_without_repeats(merged)).strip(), itertools.count(1)
        return cls(text=re.sub(rf"{_SLOT}(\s*{_SLOT})*", lambda _: f"{{{{variable {next(numbers)}}}}}", text))

    def matches(self, prompt: str) -> bool:
        """Whether the prompt is all of the fixed text, in order, with anything in the variable parts."""
        return self._earliest(prompt) is not None

    def similarity(self, prompt: str) -> float:
        """The share of the fixed text that the prompt holds, counted in pairs of words. Only a match scores 1."""
        if self.matches(prompt):
            return 1.0
        found = self._pairs.intersection(itertools.pairwise(["", *self._words(prompt), ""]))
        return min(len(found) / max(len(self._pairs), 1), 0.99)

    @cached_property
    def _pieces(self) -> list[tuple[int, str]]:
        """The stretches of text between variable parts and dates, each with its offset in `text`."""
        gaps = [found.span() for found in re.finditer(f"{VARIABLE.pattern}|{MOMENT.pattern}", self.text, MOMENT.flags)]
        edges = [0, *itertools.chain(*gaps), len(self.text)]
        pieces = ((end, self.text[start:end].lstrip()) for start, end in zip(edges[::2], edges[1::2], strict=True))
        return [(end - len(piece), piece.rstrip()) for end, piece in pieces]

    @cached_property
    def _pairs(self) -> set[tuple[str, str]]:
        pairs = itertools.pairwise(["", *self._words(VARIABLE.sub(_SLOT, self.text)), ""])
        return {pair for pair in pairs if _SLOT not in "".join(pair)}

    @cached_property
    def _is_unspaced(self) -> bool:
        return re.search(f"[{_UNSPACED}]", self.text) is not None

    def _words(self, text: str) -> list[str]:
        return _TOKEN.findall(text) if self._is_unspaced else text.split()

    def _earliest(self, prompt: str) -> list[int] | None:
        """The earliest place of each piece in the prompt, or None if the prompt does not match."""
        pieces = [piece for _, piece in self._pieces]
        start, end = len(prompt) - len(prompt.lstrip()), len(prompt.rstrip()) - len(pieces[-1])
        if len(pieces) == 1:
            return [start] if prompt.strip() == pieces[0] else None
        if not prompt.startswith(pieces[0], start) or not prompt.startswith(pieces[-1], end):
            return None
        places = [start]
        for before, piece in itertools.pairwise(pieces[:-1]):
            places.append(prompt.find(piece, places[-1] + len(before), end))
            if places[-1] < 0:
                return None
        return [*places, end] if not prompt.strip() or places[-1] + len(pieces[-2]) <= end else None


def _sentences(text: str) -> list[str]:
    return _SENTENCE.findall(text)


def _key(sentence: str) -> str:
    """What two sentences must share to count as the same."""
    return MOMENT.sub("<date>", sentence.strip())


def _space_after(text: str) -> str:
    return text[len(text.rstrip()) :]


def _merge(known: list[str], sample: list[str], shared: set[str]) -> list[str]:
    """Generalise the sentences of a template so that they cover one more sample."""
    if Template(text="".join(known).replace(_SLOT, "{{variable 0}}")).matches("".join(sample)):
        return known
    # A document that only some samples hold must not be lined up at the cost of the text around it.
    old = [key if key in shared else object() for key in map(_key, known)]
    merged: list[str] = []
    for tag, i, j, k, m in SequenceMatcher(None, old, [*map(_key, sample)], autojunk=False).get_opcodes():
        if tag != "equal":
            merged += _merge_differing(known[i:j], sample[k:m])
            continue
        for ours, theirs in zip(known[i:j], sample[k:m], strict=True):
            spaces = _space_after(ours), _space_after(theirs)
            differs = all(spaces) and spaces[0] != spaces[1]
            merged += [ours.rstrip() + max(spaces, key=len), *[_SLOT + "\n"] * differs]
    runs = itertools.groupby(merged, lambda each: each.strip() == _SLOT)
    merged = [each for is_slot, run in runs for each in [*run][-1 if is_slot else 0 :]]
    return [each if _space_after(each) or each.endswith("。") else each + "\n" for each in merged]


def _merge_differing(known: Sequence[str], sample: Sequence[str]) -> Iterator[str]:
    """Pair the sentences that differ only in a value. All others become variable parts."""
    at = 0
    for sentence in known:
        # The first few and the last few are enough: between them lies a long value, such as a document.
        near = sorted({*range(at, len(sample))[:8], *range(at, len(sample))[-8:]})
        pairs = ((index, both) for index in near if (both := _common_form(sentence.strip(), sample[index].strip())))
        if (pair := next(pairs, None)) is None:
            yield _SLOT + _space_after(sentence)
            continue
        if pair[0] > at:
            yield _SLOT + _space_after(sample[pair[0] - 1])
        spaces, at = (_space_after(sentence), _space_after(sample[pair[0]])), pair[0] + 1
        yield pair[1] + max(spaces, key=len)
        if all(spaces) and spaces[0] != spaces[1]:
            yield _SLOT + "\n"
    if at < len(sample):
        yield _SLOT + _space_after(sample[-1])


def _common_form(known: str, sentence: str) -> str | None:
    """The two sentences with slots where they differ, or None if they share neither a label nor half their words."""
    old, new = _TOKEN.findall(known), _TOKEN.findall(sentence)
    head = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False)))
    label = re.match(r"[^\0]*?\w[^\0]*?[:=>\uff1a]\s*", "".join(old[:head]))
    if len(old) * len(new) > _MOST_COMPARISONS:
        return label[0] + _SLOT if label else None
    if not label and len({*filter(str.isalnum, old)} & {*new}) < 2:
        return None
    blocks = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    form = "".join("".join(old[i:j]) if tag == "equal" else _SLOT for tag, i, j, _, _ in blocks)
    form = re.sub(rf"{_SLOT}([\s:/-]*{_SLOT})+", _SLOT, form)
    kept, most = (len(re.findall(rf"[{_UNSPACED}]|\w+", text)) for text in (form, known))
    if kept >= 2 and 2 * kept >= most and (head or 3 * kept >= 2 * most):
        return form
    return label[0] + _SLOT if label else None


def _without_repeats(sentences: Sequence[str]) -> Iterator[str]:
    """Make one variable part of each list of records, such as documents in tags, since its length may vary too."""
    keys = [*map(_key, sentences)]
    counts = Counter(keys)
    for repeats, group in itertools.groupby(range(len(keys)), lambda at: keys[at] == _SLOT or counts[keys[at]] > 1):
        run = [*group]
        inside = Counter(keys[at] for at in run)
        # A fence that stands twice around one value is no list.
        listed = [at for at in run if inside[keys[at]] > 1]
        if repeats and sum(_SLOT in keys[at] for at in listed) > 1:
            yield from sentences[run[0] : listed[0]]
            yield _SLOT + _space_after(sentences[listed[-1]])
            yield from sentences[listed[-1] + 1 : run[-1] + 1]
        else:
            yield from (sentences[at] for at in run)
