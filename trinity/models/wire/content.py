"""The `content` of a message in any protocol: a string, or a list of blocks."""

import base64
import binascii
import itertools
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from trinity.core.driver import media_type
from trinity.core.messages import Image, Part, ProviderBlock, Text, ToolResult

Body = dict[str, Any]
_TEXT_TYPES = ("text", "input_text", "output_text")
_UNMIXED_TYPES = ("tool_reference", "search_result")


class TextField(NamedTuple):
    """The field of an item that holds a text."""

    item: Body
    key: str
    #: The type to give a new block of text.
    block_type: str = "text"

    @property
    def text(self) -> str:
        content = self.item.get(self.key) or ""
        return content if isinstance(content, str) else "\n".join(block["text"] for block in _text_blocks(content))

    @property
    def takes_text(self) -> bool:
        """False where a service refuses any text: in an item that only lists tools, or beside certain blocks."""
        content = self.item.get(self.key)
        is_closed = isinstance(content, list) and any(block["type"] in _UNMIXED_TYPES for block in content)
        return self.item.get("type") != "additional_tools" and not (
            is_closed and self.item.get("type") == "tool_result"
        )

    def write(self, text: str) -> None:
        """Change the text, and keep all else. Text that was only extended keeps its blocks, for prompt caches."""
        old, content = self.text, self.item.get(self.key)
        if text == old:
            return
        if not isinstance(content, list):
            self.item[self.key] = text
        elif not (blocks := _text_blocks(content)):
            content.append({"type": self.block_type, "text": text})
        elif text.startswith(old):
            blocks[-1]["text"] += text[len(old) :]
        else:
            blocks[-1]["text"] = text
            content[:] = [block for block in content if block is blocks[-1] or block["type"] not in _TEXT_TYPES]

    def attachments(self) -> Iterator[Image | ProviderBlock]:
        """The blocks other than text: each as an image if it holds a PNG or JPEG file, and otherwise as it is."""
        content = self.item.get(self.key)
        for block in content if isinstance(content, list) else ():
            if block["type"] not in _TEXT_TYPES:
                yield _image(block) or ProviderBlock(block=block)


def write_across(fields: Sequence[TextField], text: str) -> None:
    """Write an edited copy of the fields' joined texts back, so that each block gets its own part of it.

    A block that is left with no text is removed, since services refuse one. Its cache point moves to the block before.
    """
    blocks: list[tuple[Body, str]] = []
    for item, key, _ in fields:
        is_list = isinstance(item.get(key), list)
        blocks += [(each, "text") for each in _text_blocks(item[key])] if is_list else [(item, key)]
    texts, lines, last = [block.get(key) or "" for block, key in blocks], text.split("\n"), None
    cuts = [0, *_cuts(texts, lines), len(lines)]
    for (block, key), old, (start, end) in zip(blocks, texts, itertools.pairwise(cuts), strict=True):
        if (new := "\n".join(lines[start:end]).strip()) != old.strip():
            block[key] = new and old[: len(old) - len(old.lstrip())] + new + old[len(old.rstrip()) :]
        if key == "text" and new:
            last = block
        elif last is not None and key == "text" and "cache_control" in block:
            last.setdefault("cache_control", block["cache_control"])
    for item, key, _ in fields:
        if isinstance(item.get(key), list):
            item[key] = [each for each in item[key] if each["type"] not in _TEXT_TYPES or each["text"]]


def _cuts(blocks: Sequence[str], lines: Sequence[str]) -> Iterator[int]:
    """The line at which each block but the first begins after an edit. Lines added between two join the earlier."""
    if len(blocks) < 2:
        return
    # Blank lines are left out, since they would line up by chance.
    old = [[*filter(None, map(str.strip, block.split("\n")))] for block in blocks]
    places = [place for place, line in enumerate(lines) if line.strip()]
    changes = SequenceMatcher(None, [*itertools.chain(*old)], [lines[at].strip() for at in places]).get_opcodes()
    for cut in itertools.accumulate(map(len, old[:-1])):
        index = len(places)
        if change := next((each for each in changes if each[2] > cut), None):
            tag, i, j, k, m = change
            # Of new lines that replace some on both sides of the cut, the later side gets at most as many as it had.
            index = k + cut - i if tag == "equal" or i == cut else max(m - (j - cut), min(k + 1, m))
        yield places[index] if index < len(places) else len(lines)


#: A part of a message, and for a part with text, where that stands.
Located = tuple[Part, TextField | None]


def parts_in(field: TextField, *, even_if_empty: bool) -> Iterator[Located]:
    yield from ((each, None) for each in field.attachments())
    if field.text or even_if_empty:
        yield Text(text=field.text), field


def result_in(field: TextField, call_id: str) -> Iterator[Located]:
    attached = [*field.attachments()]
    images = tuple(each.data for each in attached if isinstance(each, Image))
    yield ToolResult(call_id=call_id, text=field.text, images=images), field
    yield from ((each, None) for each in attached if isinstance(each, ProviderBlock))


class DataUrl:
    """Stands in a body for an image's URL, which is written only as it is sent. A request may hold 30 MB of them."""

    def __init__(self, image: bytes) -> None:
        self.image = image

    def __len__(self) -> int:
        return len(f"data:{media_type(self.image)};base64,") + (len(self.image) + 2) // 3 * 4

    def encoded(self) -> bytes:
        return b"data:%s;base64,%s" % (media_type(self.image).encode(), base64.b64encode(self.image))


def _text_blocks(content: list[Body]) -> list[Body]:
    return [block for block in content if block["type"] in _TEXT_TYPES]


def _image(block: Body) -> Image | None:
    url = block.get("image_url") or ""
    url = url["url"] if isinstance(url, dict) else url
    encoded = url.partition(";base64,")[2] or (block["source"].get("data") if block["type"] == "image" else "")
    try:
        media_type(data := base64.b64decode(encoded or ""))
    except (binascii.Error, ValueError):
        return None
    return Image(data=data)
