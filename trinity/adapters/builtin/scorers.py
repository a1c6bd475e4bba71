"""Comparing a reply with a data set's answer."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal

_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")


def folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def _contains(reply: str, answer: str) -> bool:
    return re.search(rf"(?<![\w-])(?<!\d[.,]){re.escape(folded(answer))}(?!\w|[.,]\d)", folded(reply)) is not None


#: Each takes the reply and one accepted answer.
TEXT_SCORERS: dict[str, Callable[[str, str], bool]] = {
    "exact": lambda reply, answer: folded(reply) == folded(answer),
    "contains": _contains,
    "regex": lambda reply, answer: re.fullmatch(answer, reply.strip()) is not None,
}


def read_number(cell: object, decimal: str | None) -> Decimal:
    """Parse a cell as a number. Raises ValueError, saying why, if it is ambiguous or not a number."""
    if not isinstance(cell, str):
        text = str(cell)
    else:
        text = re.sub(r"(?<=\d)['\s](?=\d{3}\b)", "", cell).replace("\u2212", "-")
        if decimal is None and re.search(r"\d,\d|^[-+]?[1-9]\d{0,2}(\.\d{3})+$", text):
            raise ValueError('can be read in two ways; set options.decimal = "." or ","')
        group = "." if decimal == "," else ","
        if group in text and not re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{group}]\d{{3}})+([^{group}\d]\d+)?", text):
            raise ValueError(f"does not have {decimal!r} as its decimal mark")
        text = text.replace(group, "").replace(",", ".")
    if not _PLAIN.fullmatch(text):
        raise ValueError('is not a plain number; remove any unit, or use scorer = "exact"')
    return Decimal(text)
