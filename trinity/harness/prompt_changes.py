"""Applying a trained prompt as edits in place, so that what varies stays where it is."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from difflib import SequenceMatcher
from functools import cached_property, lru_cache

from trinity.core.text import MOMENT
from trinity.harness.templates import (
    CACHED_PROMPTS,
    END_MARK,
    SENTENCE,
    START_MARK,
    VARIABLE,
    Template,
    align_pieces,
    sentence_key,
    sentences_of,
    space_after,
    spaced_sentence,
    with_end_marks,
)

#: A line of tags, a code fence or a rule.
_MARKUP = re.compile(r"(?:<[^<>]+>|\[/?\w+\]|```\w*|\W)+")
#: What introduces the text after it: "Name:", a heading, a few bare words, or a sentence that points ahead.
_LABEL = re.compile(
    r".*[:\uff1a][*_]*|#.*|\w+(?: \w+){0,3}|.*\b(?:below|following|follows|here (?:is|are)|these)\b.*", re.I
)
_CLOSER = re.compile(r"</.*|\[/.*|\W+|\W*END\b.*")
_TEXT_AFTER_FENCE = re.compile(r'^(`{3,}|~{3,}|"{3}|\[/\w+\])[ \t]+(\S.*)', re.MULTILINE)
#: Below this similarity a prompt is another one, such as a sub-agent's, and not a revision.
_LEAST_SIMILARITY = 0.5


class PromptChange:
    """The edits that turn a template into a proposed text, to be made in the prompts that the template gives.

    Every variable part stays where it is, with its label and its fence, whatever the proposal does with it.
    """

    def __init__(self, template: Template, proposal: str) -> None:
        proposal = _with_fences_alone(proposal, template.text)
        self._template, self._proposal, self._old = template, proposal, sentences_of(template.text)
        self._kept, glued = _attached_to_variables(self._old)
        has_variables = VARIABLE.search(template.text) is not None
        #: The template after the edits. It has the same variable parts, in the same order.
        self.text = _edited(self._old, sentences_of(proposal), self._kept, glued) if has_variables else proposal.strip()
        self._new_pieces = VARIABLE.split(with_end_marks(self.text)) if has_variables else [with_end_marks(proposal)]
        self._keys, self._has_variables = [*map(sentence_key, self._old)], has_variables
        self._is_dated = MOMENT.search(template.text) is not None

    @lru_cache(CACHED_PROMPTS)  # noqa: B019
    def apply(self, prompt: str) -> str | None:
        """Return the edited prompt, or None if the place of any edit is gone or in doubt."""
        if (spans := align_pieces(self._template._pieces, with_end_marks(prompt))) is not None:
            return self._apply_to_match(with_end_marks(prompt), spans)
        return self._apply_to_revision(prompt) if self._template.similarity(prompt) >= _LEAST_SIMILARITY else None

    @property
    def left_out(self) -> list[str]:
        """The sentences of the proposal that would have moved, copied or invented a variable part."""
        real = self.text if self._has_variables else ""
        return [
            each.strip() for each in sentences_of(self._proposal) if VARIABLE.search(each) and each.strip() not in real
        ]

    def _apply_to_match(self, prompt: str, spans: Sequence[tuple[int, int]]) -> str | None:
        pieces, parts, done = self._template._pieces, [], 0
        dated = {
            then.strip(): now.strip()
            for piece, (start, end) in zip(pieces, spans, strict=True)
            if piece.is_dated
            for then, now in zip(
                sentences_of(piece.core.strip(START_MARK + END_MARK)),
                sentences_of(prompt[start:end].strip(START_MARK + END_MARK)),
                strict=False,
            )
            if then != now
        }
        for index, (old, new, (start, end)) in enumerate(zip(pieces, self._new_pieces, spans, strict=True)):
            if old.core == new.strip():
                continue
            # If the piece also fits further on, one of the two is a copy in a variable part, and we cannot tell which.
            if align_pieces(pieces[index:], prompt, start + 1) is not None:
                return None
            before = "" if old.text[0].isspace() else new[: len(new) - len(new.lstrip())]
            after = "" if old.text[-1].isspace() else space_after(new)
            parts += [prompt[done:start], before, self._redated(new.strip(), dated), after]
            done = end
        return "".join([*parts, prompt[done:]])[1:-1].strip()

    def _apply_to_revision(self, prompt: str) -> str | None:
        """Edit a prompt whose owner has changed other parts of its fixed text, or has added to it."""
        sentences = sentences_of(prompt)
        keys = [*map(sentence_key if self._is_dated else str.strip, sentences)]
        places = self._places(keys)
        known = {place: self._old[index].strip() for index, place in places.items() if 0 <= index < len(self._old)}
        dated = {
            then: sentences[at].strip()
            for at, then in known.items()
            if "<date>" in keys[at] and then != sentences[at].strip()
        }
        # Text that the template does not know may be a variable part, and so keeps its label and its fence too.
        kept, _ = _attached_to_variables([known.get(at, "{{variable 0}}") for at in range(len(keys))])
        for first, end, text, space in self._edits:
            if not self._is_in_fixed_text(first, end, places):
                return None
            text = self._redated(text, dated)
            gone = [places[index] for index in range(first, end) if index in places and places[index] not in kept]
            if VARIABLE.search(text) and self._has_variables:
                old = "".join(self._old[first:end])
                reworded = PromptChange(Template(text=old), text)
                gone = [*range(places.get(first, 0), places.get(end - 1, -1) + 1)]
                current = "".join(sentences[at] for at in gone)
                if not reworded._template.matches(current) or (filled := reworded.apply(current)) is None:
                    return None
                text = filled
            if gone:
                _replace(sentences, gone, text)
            elif text and not self._insert(sentences, places, first, text, space):
                return None
        return "".join(sentences).strip()

    def _redated(self, text: str, current: Mapping[str, str]) -> str:
        """Update the dates in new text. `current` has each sentence of the template whose date has moved on."""
        if not current:
            return text
        dates = {
            then: now
            for old, new in current.items()
            for then, now in zip(MOMENT.findall(old), MOMENT.findall(new), strict=False)
            # "Never ship on Monday" is no copy of "Today is Monday", unless it takes that sentence's place.
            if old not in self.text or re.search(r"\d", then)
        }
        unchanged = {each.strip() for each in self._old}

        def redate(found: re.Match[str]) -> str:
            if (sentence := found[0].strip().strip(START_MARK + END_MARK)) in current or sentence in unchanged:
                return found[0].replace(sentence, current.get(sentence, sentence))
            return MOMENT.sub(lambda date: dates.get(date[0], date[0]), found[0])

        return SENTENCE.sub(redate, text)

    @cached_property
    def _edits(self) -> list[tuple[int, int, str, str]]:
        """Each is a range of the template's sentences, the text to put there, and the white space before that."""
        new = sentences_of(self.text)
        blocks = SequenceMatcher(None, self._keys, [*map(sentence_key, new)], autojunk=False).get_opcodes()
        return [
            (i, j, "".join(new[k:m]).strip(), space_after(new[k - 1 if k else m - 1]) or "\n" if new else "")
            for tag, i, j, k, m in blocks
            if tag != "equal"
        ]

    def _places(self, keys: Sequence[str]) -> dict[int, int]:
        """Where the template's sentences are among a prompt's. Any that is copied or out of order is left out."""
        ours, theirs = defaultdict(list), defaultdict(list)
        for place, key in enumerate(keys):
            theirs[key].append(place)
        for index, key in enumerate(self._keys):
            ours[key].append(index)
            if VARIABLE.search(key):
                label = VARIABLE.split(key)[0]
                theirs[key] = [place for place, each in enumerate(keys) if label and each.startswith(label)]
        found = sorted(
            pair
            for key in ours
            if len(ours[key]) == len(theirs[key])
            for pair in zip(ours[key], theirs[key], strict=True)
        )
        highest = itertools.accumulate((place for _, place in found), max)
        lowest = [*itertools.accumulate((place for _, place in reversed(found)), min)][::-1]
        in_order = {
            index: place for (index, place), *ends in zip(found, highest, lowest, strict=True) if {*ends} == {place}
        }
        return {-1: -1, **in_order, len(self._old): len(keys)}

    def _is_in_fixed_text(self, first: int, end: int, places: Mapping[int, int]) -> bool:
        """Whether the sentences to edit are there, and are not a customer's copy of some that the owner has removed."""
        if any(index not in places and not _MARKUP.fullmatch(self._keys[index]) for index in range(first, end)):
            return False
        if not self._has_variables or (first == end and first in (0, len(self._old))):
            return True
        labels = [index for index in sorted(self._kept) if not self._keys[index].startswith("{{variable ")]
        nearest = [*[each for each in labels if each < first][-1:], *[each for each in labels if each >= end][:1]]
        has_neighbour = first == end or _follows(places, first) or _follows(places, end)
        return has_neighbour and all(index in places for index in nearest)

    def _insert(self, sentences: list[str], places: Mapping[int, int], index: int, text: str, space: str) -> bool:
        """Put the text before the template's sentence `index`, or after the unknown text that is labelled there."""
        while index < len(self._old) and not _follows(places, index) and _CLOSER.fullmatch(self._keys[index]):
            index += 1
        if index and index - 1 in places and (_follows(places, index) or not _opens(self._keys[index - 1])):
            place = places[index - 1]
        elif index == len(self._old):
            place = len(sentences) - 1
        elif index in places or not index:
            place = places[index] if index else 0
            sentences[place] = text + space + sentences[place]
            return True
        else:
            return False
        sentences[place] = sentences[place].rstrip() + space + text + space_after(sentences[place])
        return True


def _with_fences_alone(proposal: str, template: str) -> str:
    """Move text that the proposal puts after one of the template's closing fences to the next line."""
    lines = {line.strip() for line in template.splitlines()}

    def split(found: re.Match[str]) -> str:
        return f"{found[1]}\n{found[2]}" if found[1] in lines and found[0].strip() not in lines else found[0]

    return _TEXT_AFTER_FENCE.sub(split, proposal)


def _follows(places: Mapping[int, int], index: int) -> bool:
    """Whether a sentence of the template comes straight after the one before it in the prompt too."""
    return index in places and places.get(index - 1) == places[index] - 1


def _replace(sentences: list[str], places: Sequence[int], text: str) -> None:
    """Put the text in the first of these places, and empty the others."""
    for place in places:
        space, sentences[place] = space_after(sentences[place]), ""
        if text:
            sentences[place], text = text + space, ""
        elif (last := next((at for at in reversed(range(place)) if sentences[at]), None)) is not None:
            sentences[last] = sentences[last].rstrip() + _wider(space, space_after(sentences[last]))


def _attached_to_variables(sentences: Sequence[str]) -> tuple[set[int], set[int]]:
    """The sentences that hold, label or fence a variable part, and those before which nothing may be inserted."""
    keys = [each.strip() for each in sentences]
    variables = [index for index, key in enumerate(keys) if VARIABLE.search(key)]
    kept, glued = {*variables}, set[int]()
    for index in variables:
        first = last = index
        while first and _MARKUP.fullmatch(keys[first - 1]) and not keys[first - 1].startswith(("</", "[/")):
            first -= 1
        is_bare = VARIABLE.match(keys[index]) is not None
        if first and _opens(keys[first - 1]) and (is_bare or keys[first - 1].endswith(":")):
            first -= 1
        while last + 1 < len(keys) and _CLOSER.fullmatch(keys[last + 1]):
            last += 1
        kept.update(range(first, last + 1))
        glued.update(range(first + 1, last + 1))
    opened: dict[str, int] = {}
    for index, key in enumerate(keys):
        if fence := re.fullmatch(r"</?([\w-]+)[^<>]*>|(```|\"\"\")\w*", key):
            if (name := fence[1] or fence[2]) not in opened:
                opened[name] = index
            elif any(map(range(start := opened.pop(name), index).__contains__, variables)):
                kept |= {start, index}
    return kept, glued


def _opens(key: str) -> bool:
    """Whether a sentence introduces what comes after it."""
    return bool(_LABEL.fullmatch(key) or (_MARKUP.fullmatch(key) and not key.startswith(("</", "[/"))))


def _edited(old: Sequence[str], new: Sequence[str], kept: Set[int], glued: Set[int]) -> str:
    """Return the proposal `new`, with the `kept` sentences of `old` where they were and nothing before the `glued`."""
    old_keys, names_variables = [*map(sentence_key, old)], any(map(VARIABLE.search, new))
    forms = {key: Template(text=each.strip()) for key, each in zip(old_keys, old, strict=True) if VARIABLE.search(key)}
    new_keys = [
        next((key for key, form in forms.items() if _stands_for(each, form)), sentence_key(each)) for each in new
    ]
    blocks = SequenceMatcher(None, old_keys, new_keys, autojunk=False).get_opcodes()
    changes = [block for block in blocks if block[0] != "equal"]
    moved = Counter(old_keys[index] for _, i, j, _, _ in changes for index in range(i, j) if index in kept)
    # What the proposal has in the place of each labelled variable part that it does not name.
    values = {
        i: new_keys[k:m] for _, i, j, k, m in changes if j == i + 1 and i in glued and VARIABLE.fullmatch(old_keys[i])
    }
    is_filled_in = not names_variables and len(values) > 1 and all(values.values())
    parts: list[str] = []
    waiting: list[str] = []
    for tag, i, j, k, m in blocks:
        if tag != "equal":
            is_value = i in values and (is_filled_in or all(map(_MARKUP.fullmatch, values[i])))
            for at in range(k + 1 if j == len(old) and is_filled_in else m, m) if is_value else range(k, m):
                if moved[new_keys[at]] > 0:
                    moved[new_keys[at]] -= 1
                elif not VARIABLE.search(new[at]):
                    waiting.append(new[at])
        # New text goes where the first text that it replaces was.
        start = next((index for index in range(i, j) if index not in kept), i) if tag != "equal" else i
        for index in range(i, j):
            if index >= start and index not in glued:
                parts, waiting = parts + waiting, []
            if tag == "equal":
                theirs = new[k + index - i]
                is_reworded = VARIABLE.search(theirs) is not None
                space = space_after(old[index] if index + 1 in glued else theirs) or space_after(old[index])
                parts.append((theirs if is_reworded else old[index]).rstrip() + space)
            elif index in kept:
                parts.append(old[index])
    return "".join(map(spaced_sentence, parts + waiting)).strip()


def _stands_for(sentence: str, form: Template) -> bool:
    """Whether a proposed sentence is this one with a variable part: filled in, or reworded with its label intact."""
    if not re.search(r"\w", VARIABLE.sub("", form.text)):
        return sentence.strip() == form.text
    if not (names := VARIABLE.findall(sentence)):
        return form.matches(sentence)
    labelled = re.findall(rf"(?:\S+ +){{0,2}}\S*{VARIABLE.pattern}\S*", form.text)
    return names == VARIABLE.findall(form.text) and all(each.rstrip(".,") in sentence for each in labelled)


def _wider(*spaces: str) -> str:
    return max(spaces, key=lambda space: space.count("\n"))
