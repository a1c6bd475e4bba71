"""Finding a quote in a text. Typesetting may differ between the two; words, numbers and signs may not."""

import re
import unicodedata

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
    """The first span of `text` that says the same as `quote`, from the start of a word to the end of one."""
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
