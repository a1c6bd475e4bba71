"""A system prompt as fixed text and variable parts, learnt from samples."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import cached_property, lru_cache, reduce
from typing import Self

from trinity.core.data import Record
from trinity.core.text import MOMENT

#: How a template's text shows a variable part.
VARIABLE = re.compile(r"\{\{variable \d+\}\}")
#: A variable part before it has its number.
_SLOT = "\0"
#: A line, or one sentence of a line, with the white space after it.
SENTENCE = re.compile(r"(?=\S)(?:[^\n.!?。<]+|[.!?](?!\s)|<(?!/[\w-]+> ))*+(?:[.!?。]|</[\w-]+>)?\s*")
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_TOKEN = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+(?:[-'.@/][^\W{_UNSPACED}]+)*|\s+|.")
_MOST_COMPARISONS = 40_000
#: Put around a prompt and a template, so that the first and last fixed text match only at the ends.
START_MARK, END_MARK = "\x02", "\x03"
#: Every turn of a conversation sends its prompt again.
CACHED_PROMPTS = 64


class Template(Record):
    """The text that an agent's prompts share, with `{{variable 1}}` and so on where they differ.

    A variable part may be a few words or many lines. Dates and times are shown as they were, and match any others.
    """

    text: str

    @classmethod
    def of(cls, prompts: Iterable[str]) -> Self:
        """Learn the template of these prompts. It matches every one of them."""
        texts = [prompt.replace(_SLOT, " ") for prompt in dict.fromkeys(prompts)] or [""]
        samples = [*map(sentences_of, texts)]
        shared = set.intersection(*({*map(sentence_key, sample)} for sample in samples))
        merged = reduce(lambda known, sample: _merge(known, sample, shared), samples)
        text, numbers = "".join(_without_repeats(merged)).strip(), itertools.count(1)
        text = re.sub(rf"{_SLOT}(\s*{_SLOT})*", lambda _: f"{{{{variable {next(numbers)}}}}}", text)
        # A value of several sentences has taken in the rest of its line, from its closing tag or quote.
        rough = cls(text=text)
        values = [rough.values(each) or {} for each in texts]
        for name in re.findall(rf"(?<=\S){VARIABLE.pattern}", text):
            ending = os.path.commonprefix([each.get(name, "")[::-1] for each in values])[::-1]  # noqa: RUF071
            if "\n" not in ending and (closing := re.search(r'(?:</[\w-]+>|"(?= \w)).*', ending)):
                text = text.replace(name, name + closing[0])
        return cls(text=text)

    def matches(self, prompt: str) -> bool:
        """Whether the prompt is all of the fixed text, in order, with anything in the variable parts."""
        return align_pieces(self._pieces, with_end_marks(prompt)) is not None

    def values(self, prompt: str) -> dict[str, str] | None:
        """What the prompt has in each variable part, or None if it does not match."""
        if (spans := align_pieces(self._pieces, prompt := with_end_marks(prompt))) is None:
            return None
        between = (prompt[before[1] : after[0]].strip() for before, after in itertools.pairwise(spans))
        return dict(zip(VARIABLE.findall(self.text), between, strict=True))

    def without_values(self, text: str, prompts: Iterable[str]) -> str:
        """Put a variable part's name back wherever `text` has copied its lines from one of these prompts."""
        for prompt in prompts:
            for name, value in (self.values(prompt) or {}).items():
                if value and name not in text and value not in self.text:
                    text = f"\n{text}\n".replace(f"\n{value}\n", f"\n{name}\n", 1)[1:-1]
        return text

    @lru_cache(CACHED_PROMPTS)  # noqa: B019
    def similarity(self, prompt: str) -> float:
        """The share of the fixed text that the prompt holds, counted in pairs of words. Only a match scores 1."""
        if self.matches(prompt):
            return 1.0
        found = self._pairs.intersection(itertools.pairwise(["", *self._words(prompt), ""]))
        return min(len(found) / max(len(self._pairs), 1), 0.99)

    @cached_property
    def _pieces(self) -> list["_Piece"]:
        return [*map(_Piece, VARIABLE.split(with_end_marks(self.text)))]

    @cached_property
    def _pairs(self) -> set[tuple[str, str]]:
        pairs = itertools.pairwise(["", *self._words(VARIABLE.sub(_SLOT, self.text)), ""])
        return {pair for pair in pairs if _SLOT not in "".join(pair)}

    @cached_property
    def _is_unspaced(self) -> bool:
        return re.search(f"[{_UNSPACED}]", self.text) is not None

    def _words(self, text: str) -> list[str]:
        return _TOKEN.findall(text) if self._is_unspaced else text.split()


class _Piece:
    """The fixed text between two variable parts. It is found whatever its dates and the white space around it."""

    def __init__(self, text: str) -> None:
        self.text, self.core = text, text.strip()
        self.is_dated = len(undated := MOMENT.split(self.core)) > 1
        self._pattern = re.compile(f"(?:{MOMENT.pattern})".join(map(re.escape, undated))) if self.is_dated else None

    def find(self, prompt: str, start: int) -> tuple[int, int] | None:
        if self._pattern:
            return found.span() if (found := self._pattern.search(prompt, start)) else None
        return (at, at + len(self.core)) if (at := prompt.find(self.core, start)) >= 0 else None


def align_pieces(pieces: Sequence[_Piece], prompt: str, start: int = 0) -> list[tuple[int, int]] | None:
    """The earliest span of each piece, in order, or None if one is missing."""
    spans = []
    for piece in pieces:
        if (span := piece.find(prompt, start)) is None:
            return None
        spans.append(span)
        start = span[1]
    return spans


def with_end_marks(text: str) -> str:
    return START_MARK + text.strip() + END_MARK


def spaced_sentence(sentence: str) -> str:
    return sentence if space_after(sentence) or sentence.endswith("。") else sentence + "\n"


def sentences_of(text: str) -> list[str]:
    return SENTENCE.findall(text)


def sentence_key(sentence: str) -> str:
    """What two sentences must share to count as the same."""
    return MOMENT.sub("<date>", sentence.strip())


def space_after(text: str) -> str:
    return text[len(text.rstrip()) :]


def _merge(known: list[str], sample: list[str], shared: set[str]) -> list[str]:
    """Generalise the sentences of a template so that they cover one more sample."""
    if Template(text="".join(known).replace(_SLOT, "{{variable 0}}")).matches("".join(sample)):
        return known
    # A document that only some samples hold must not be lined up at the cost of the text around it.
    old = [key if key in shared else object() for key in map(sentence_key, known)]
    merged: list[str] = []
    for tag, i, j, k, m in SequenceMatcher(None, old, [*map(sentence_key, sample)], autojunk=False).get_opcodes():
        if tag != "equal":
            merged += _merge_differing(known[i:j], sample[k:m])
            continue
        for ours, theirs in zip(known[i:j], sample[k:m], strict=True):
            spaces = space_after(ours), space_after(theirs)
            differs = all(spaces) and spaces[0] != spaces[1]
            merged += [ours.rstrip() + max(spaces, key=len), *[_SLOT + "\n"] * differs]
    runs = itertools.groupby(merged, lambda each: each.strip() == _SLOT)
    merged = [each for is_slot, run in runs for each in [*run][-1 if is_slot else 0 :]]
    return [*map(spaced_sentence, merged)]


def _merge_differing(known: Sequence[str], sample: Sequence[str]) -> Iterator[str]:
    """Pair the sentences that differ only in a value. All others become variable parts."""
    at = 0
    for sentence in known:
        # The first few and the last few are enough: between them lies a long value, such as a document.
        near = sorted({*range(at, len(sample))[:8], *range(at, len(sample))[-8:]})
        pairs = ((index, both) for index in near if (both := _common_form(sentence.strip(), sample[index].strip())))
        if (pair := next(pairs, None)) is None:
            yield _SLOT + space_after(sentence)
            continue
        if pair[0] > at:
            yield _SLOT + space_after(sample[pair[0] - 1])
        spaces, at = (space_after(sentence), space_after(sample[pair[0]])), pair[0] + 1
        yield pair[1] + max(spaces, key=len)
        if all(spaces) and spaces[0] != spaces[1]:
            yield _SLOT + "\n"
    if at < len(sample):
        yield _SLOT + min(filter(None, map(space_after, [sample[-1], *known[-1:]])), key=len, default="")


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
    keys = [*map(sentence_key, sentences)]
    counts = Counter(keys)
    for repeats, group in itertools.groupby(range(len(keys)), lambda at: keys[at] == _SLOT or counts[keys[at]] > 1):
        run = [*group]
        inside = Counter(keys[at] for at in run)
        # A fence that stands twice around one value is no list.
        listed = [at for at in run if inside[keys[at]] > 1]
        if repeats and sum(_SLOT in keys[at] for at in listed) > 1:
            yield from sentences[run[0] : listed[0]]
            yield _SLOT + space_after(sentences[listed[-1]])
            yield from sentences[listed[-1] + 1 : run[-1] + 1]
        else:
            yield from (sentences[at] for at in run)
