"""A library as a page of Markdown: topic, directions, tasks, and each claim with its quote."""

import re

from trinity.core.prompts import render
from trinity.core.text import one_line
from trinity.stages.discover.library import Library


def tree_text(library: Library) -> str:
    return render(__package__, "tree", library=library, plain=_plain) + "\n"


def _plain(text: object) -> str:
    """Put untrusted text on one line, escaped so that Markdown cannot make a link, an image or a tag of it."""
    return re.sub(r"[\\`*_\[\]<>&|#~]", r"\\\g<0>", one_line(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(text))))
