"""The `content` of a message in any protocol: a string, or a list of blocks."""

import base64
import binascii
from collections.abc import Iterator
from typing import Any, NamedTuple

from trinity.core.driver import media_type
from trinity.core.messages import Image, Part, ProviderBlock, Text, ToolResult

Body = dict[str, Any]
_TEXT_TYPES = ("text", "input_text", "output_text")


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
