"""Comparing a reply with a data set's answer, as a person would."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction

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


def plain(text: str) -> str:
    """The text with one form of each character, and single spaces."""
    pieces = _NOT_FLATTENED.split(text)
    pieces[::2] = [unicodedata.normalize("NFKC", piece) for piece in pieces[::2]]
    return " ".join("".join(pieces).translate(_TYPOGRAPHY).split())


def folded(text: str) -> str:
    return plain(text).casefold().removesuffix(".")


def bare(text: str) -> str:
    """The text without emphasis, quotes, a box, the brackets around a letter, and a last full stop."""
    text = plain(text).rstrip(".\u3002")
    for _ in range(8):
        if found := _WRAPPED.fullmatch(text):
            text = found[found.lastindex or 0].strip().rstrip(".\u3002")
    return text


def numbers_in(text: str, decimal: str | None = None) -> Iterator[Fraction]:
    """The numbers that a text states. A fraction is one number, and a power or a time is none."""
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", plain(text).replace("{,}", ",").replace("\\$", "$"))
    text = re.sub(r"(?<=\d)\\[,!](?=\d{3})", "", text)
    for found in _NUMBER.finditer(text.translate(str.maketrans(".,", ",.")) if decimal == "," else text):
        if not found["raised"] and int(found["below"] or 1):
            digits = f"{found['whole'].replace(',', '') or 0}{found['part'] or ''}e{found['exponent'] or 0}"
            yield Fraction(digits) / int(found["below"] or 1) * (-1 if found["minus"] else 1)


def number_of(text: str, decimal: str | None = None) -> Fraction | None:
    """The number that a text is. One with a leading zero is a code, and not a number."""
    is_number = re.fullmatch(r"-?(?!0\d)[\d.,]+", text := bare(text))
    return found[0] if is_number and len(found := [*numbers_in(text, decimal)]) == 1 else None


def is_same(reply: str, answer: str, decimal: str | None = None) -> bool:
    if (number := number_of(answer, decimal)) is not None and number == number_of(reply, decimal):
        return True
    return folded(reply) == folded(answer) or (bool(bare(answer)) and bare(reply).casefold() == bare(answer).casefold())


def mentions(reply: str, answer: str) -> list[re.Match[str]]:
    """Where the reply holds the answer as whole words. A single letter must have the answer's case."""
    answer = bare(answer) or plain(answer)
    before = rf"(?<!{_LETTER})(?<!-)(?<!\d[.,])" * bool(re.match(_LETTER, answer))
    after = rf"(?!{_LETTER}|[.,]\d)" * bool(re.match(_LETTER, answer[-1:]))
    # "A" and "I" before a word are English, and not an option's letter.
    after += r"(?! (?!is |was |or |and )[a-z])" * (answer in ("A", "I"))
    return [*re.finditer(before + re.escape(answer) + after, plain(reply), re.I * (len(answer) > 1))]


def contains(reply: str, answer: str, decimal: str | None = None) -> bool:
    number = number_of(answer, decimal)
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
