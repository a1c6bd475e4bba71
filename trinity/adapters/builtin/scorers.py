"""Taking the answer from a reply, and comparing it with a data set's answer as a person would."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from string import ascii_uppercase

from trinity.core.schemas import objects_in

_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2212\u2010\u2011\u2013\u2044", "''\"\"----/")
#: NFKC would make 23 of 2³, and 11/2 of 1½.
_NOT_FLATTENED = re.compile("([\u00b2\u00b3\u00b9\u00bc-\u00be\u2070-\u209f\u2150-\u215e])")
#: Scripts that put no space between words.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_LETTER = rf"[^\W{_UNSPACED}]"
_WRAPPED = re.compile(
    r"\*\*(.+)\*\*|\*(.+)\*|`(.+)`|\"(.+)\"|\$(.+)\$|\\\((.+)\\\)|\\(?:boxed|text)\{(.+)\}|\(?([^\W\d])\)"
)
_NUMBER = re.compile(
    rf"(?<!{_LETTER})(?<![\d.^/])(?P<minus>(?<![)\]])-)?[$€£¥]?(?P<whole>\d{{1,3}}(?:,\d{{3}})+(?!\d)|\d{{1,300}}|(?=\.\d))"
    r"(?P<part>\.\d{1,300})?(?:e(?P<exponent>[-+]?\d{1,3})\b)?(?:/(?P<below>\d{1,300}))?"
    r"(?P<raised>\^|[\u00b2\u00b3\u00b9\u00bc-\u00be\u2070-\u2079]|[.,:]\d|\d)?"
)


def _normalised(text: str) -> str:
    """The text with one Unicode form of each character, plain quotes and dashes, and single spaces."""
    pieces = _NOT_FLATTENED.split(text)
    pieces[::2] = [unicodedata.normalize("NFKC", piece) for piece in pieces[::2]]
    return " ".join("".join(pieces).translate(_TYPOGRAPHY).split())


def folded(text: str) -> str:
    """The text in lower case and without a last full stop, for comparing."""
    return _normalised(text).casefold().removesuffix(".")


def bare(text: str) -> str:
    """The text without emphasis, quotes, a box, the brackets around a letter, and a last full stop."""
    text = _normalised(text).rstrip(".\u3002")
    for _ in range(8):
        if found := _WRAPPED.fullmatch(text):
            text = found[found.lastindex or 0].strip().rstrip(".\u3002")
    return text


def numbers_in(text: str, decimal: str | None = None) -> Iterator[Fraction]:
    """The numbers that a text states. A fraction is one number, and a power or a time is none."""
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", _normalised(text).replace("{,}", ",").replace("\\$", "$"))
    text = re.sub(r"(?<=\d)\\[,!](?=\d{3})", "", text)
    for found in _NUMBER.finditer(text.translate(str.maketrans(".,", ",.")) if decimal == "," else text):
        if not found["raised"] and int(found["below"] or 1):
            digits = f"{found['whole'].replace(',', '') or 0}{found['part'] or ''}e{found['exponent'] or 0}"
            yield Fraction(digits) / int(found["below"] or 1) * (-1 if found["minus"] else 1)


def _as_number(text: str, decimal: str | None = None) -> Fraction | None:
    """The text as a number, or None. Digits with a leading zero are a code, and not a number."""
    is_number = re.fullmatch(r"-?(?!0\d)[\d.,]+", text := bare(text))
    return found[0] if is_number and len(found := [*numbers_in(text, decimal)]) == 1 else None


def is_same(reply: str, answer: str, decimal: str | None = None) -> bool:
    if (number := _as_number(answer, decimal)) is not None and number == _as_number(reply, decimal):
        return True
    return folded(reply) == folded(answer) or (bool(bare(answer)) and bare(reply).casefold() == bare(answer).casefold())


def mentions(reply: str, answer: str) -> list[re.Match[str]]:
    """Where the reply holds the answer as whole words. A single letter must have the answer's case."""
    answer = bare(answer) or _normalised(answer)
    before = rf"(?<!{_LETTER})(?<!-)(?<!\d[.,])" * bool(re.match(_LETTER, answer))
    after = rf"(?!{_LETTER}|[.,]\d)" * bool(re.match(_LETTER, answer[-1:]))
    # "A" and "I" before a word are English, and not an option's letter.
    after += r"(?! (?!is |was |or |and )[a-z])" * (answer in ("A", "I"))
    return [*re.finditer(before + re.escape(answer) + after, _normalised(reply), re.I * (len(answer) > 1))]


def contains(reply: str, answer: str, decimal: str | None = None) -> bool:
    number = _as_number(answer, decimal)
    return bool(mentions(reply, answer)) if number is None else number in numbers_in(reply, decimal)


def token_f1(reply: str, answer: str, _: str | None = None) -> float:
    """The F1 of their words, without punctuation and English articles. An unspaced script counts by character."""
    own, right = (Counter(re.findall(rf"[{_UNSPACED}]|{_LETTER}+", folded(text))) for text in (reply, answer))
    if right.keys() - (articles := {"a", "an", "the"}):
        own, right = (Counter({word: n for word, n in each.items() if word not in articles}) for each in (own, right))
    return 2 * (own & right).total() / (own.total() + right.total() or 1)


#: Each takes the reply, one accepted answer, and the decimal mark.
TEXT_SCORERS: dict[str, Callable[[str, str, str | None], float]] = {
    "exact": is_same,
    "contains": contains,
    "regex": lambda reply, answer, _: re.fullmatch(answer, reply.strip()) is not None,
    "f1": token_f1,
}


def read_number(cell: object, decimal: str | None) -> Decimal:
    """Parse a cell as a number. Raises ValueError, saying why, if it is ambiguous or not a number."""
    if not isinstance(cell, str):
        text = str(cell)
    else:
        text = re.sub(r"(?<=\d)['\s](?=\d{3}\b)", "", cell).replace("\u2212", "-")
        if decimal is None and re.search(r"\d,\d|^[-+]?[1-9]\d{0,2}(\.\d{3})+$", text) and len(text.split()) == 1:
            raise ValueError('can be read in two ways; set options.decimal to the decimal mark, "." or "," in quotes')
        group = "." if decimal == "," else ","
        grouped = re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{group}]\d{{3}})+([^{group}\d]\d+)?", text)
        if group in text and not grouped and len(text.split()) == 1:
            raise ValueError(f"does not have {decimal!r} as its decimal mark")
        text = text.replace(group, "").replace(",", ".")
    if not _PLAIN.fullmatch(text):
        raise ValueError(
            'is not a plain number; take the number out with options.answer_pattern, or use scorer = "math"'
        )
    return Decimal(text)


_MARKER = re.compile(
    r"(?:\banswer(?:\s+is\b|[*_\s]*[:\uff1a])|^####|\u7b54\u6848[\u662f\u4e3a:\uff1a])[*_\s:\uff1a]*?(?=\S)",
    re.I | re.M,
)
_BOX = re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
_LEAD_IN = re.compile(r".*(?:\b(?:is|are|was|were|be|it's)\s|[:=])\s*", re.I)
_CODE = re.compile(r"```[^\n`]*\n(.*?)```", re.S)
_DEFINES = re.compile(r"^\s*(?:def|async def|class) \w", re.M)
#: Only the end of a long reply is searched for its answer.
_READ_CHARS = 4000


def marked_answer(reply: str) -> str | None:
    """The last answer that a reply marks as one: after "Answer:" or the like, in a box, or as JSON."""
    reply = reply[-_READ_CHARS:]
    found = [(box.end(), box[1]) for box in _BOX.finditer(reply)]
    found += [(mark.end(), reply[mark.end() :].strip("*_ \n").partition("\n")[0]) for mark in _MARKER.finditer(reply)]
    found += [(end, str(value["answer"])) for _, end, value in objects_in(reply) if "answer" in value]
    return max(found)[1].strip("*_ ") if found else None


def final_text(reply: str) -> str:
    """The marked answer, or else the last line."""
    return marked_answer(reply) or reply[-_READ_CHARS:].strip().rpartition("\n")[2]


def possible_answers(reply: str) -> list[str]:
    """The parts of a reply that may be its short answer: all of it, its final text, or what follows "is" there."""
    final = final_text(reply)
    return [reply, final, _LEAD_IN.sub("", final, count=1)]


def final_number(reply: str, decimal: str | None) -> Fraction | None:
    """The first number of the marked answer, after any sum that leads to it. Without a mark, the last number."""
    if (text := marked_answer(reply)) is not None:
        return next(numbers_in(text.rpartition("=")[2], decimal), None)
    return next(reversed([*numbers_in(reply[-_READ_CHARS:], decimal)]), None)


def final_choice(reply: str, choices: Sequence[str], *, lettered: bool) -> str | None:
    """The one choice that the reply's final text names, by its letter or in words. None if it names several."""
    final = final_text(reply)
    letters = dict(zip(ascii_uppercase, choices, strict=False)) if lettered else {}
    if by_letter := {letters[each] for each in letters if re.match(rf"\W*{each}(?:[).:,*]|$)", final)}:
        return by_letter.pop()
    if whole := [each for each in choices if is_same(final, each)]:
        return whole[0]
    spaced = final.replace("_", " ")
    spans = [(found.span(), each) for each in choices for found in mentions(spaced, each.replace("_", " "))]
    spans += [(found.span(), letters[each]) for each in letters for found in mentions(spaced, each)]
    # A mention inside a longer one does not count, as "card arrival" in "card arrival fee".
    named = {
        choice
        for (start, end), choice in spans
        if not any(left <= start and end <= right and right - left > end - start for (left, right), _ in spans)
    }
    return named.pop() if len(named) == 1 else None


def final_code(reply: str) -> str:
    """The last fenced block, or else the whole reply. A block that only shows the code in use is passed over."""
    blocks = _CODE.findall(reply)
    return next(reversed([block for block in blocks if _DEFINES.search(block)] or blocks), reply)
