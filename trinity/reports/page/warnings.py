"""Warnings for someone who has only the page. They were recorded for someone who has the run's folder."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_REVIEWS = r"The capability tree was frozen .*capability-tree\.json\."
_REWORDED = {
    _REVIEWS: "A reviewing model still had objections to the capability tree. That does not touch the test's result.",
    r"runs\.json and later stages get (.*) The ledger holds them all\.": r"Training read only \1",
    r"test-looks\.jsonl cannot be written in the project's folder": "The record of used test cases could not be kept",
    r"is in the run's earlier-N folders, and outside": "is outside",
    r" Set its usd_per_mtok\.": " Its price can be set in the project.",
    r"Change `seed` for (a fresh test|new ones)\.": "Only a test on fresh cases settles it.",
    r"^(.*) has no sealed test yet": r'The run "\1" has no sealed test yet',
    r"ended by --finish": "ended early on request",
    r"split anew with another seed or --out": "a new run has to split the cases anew",
}


class PageWarning(NamedTuple):
    text: str
    #: The section of the page that says more, or "".
    section: str


def for_the_page(warnings: Iterable[str]) -> list[PageWarning]:
    found = []
    for text in warnings:
        section = "tree" if re.search(_REVIEWS, text) else ""
        for pattern, replacement in _REWORDED.items():
            text = re.sub(pattern, replacement, text)
        found.append(PageWarning(text, section))
    return found
