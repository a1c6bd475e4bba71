"""Descriptions for a catalogue, from the environments' own docstrings."""

import inspect

from trinity.core.text import one_line


def summary(*documented: object) -> str:
    """The first paragraph of prose of each."""
    texts = [inspect.cleandoc(each.__doc__ or "").split("\n\n") for each in documented]
    firsts = [next((part for part in parts if not part.startswith("#")), "") for parts in texts]
    return ". ".join(one_line(part).rstrip(".") for part in firsts if part.strip())[:500]
