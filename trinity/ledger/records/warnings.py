"""A warning as a ledger holds it."""

from typing import Self

from pydantic import Field

from trinity.core.data import Record
from trinity.core.notices import Notice, NoticePart


class StoredWarning(Record):
    #: As a terminal words it.
    text: str
    #: Empty if it holds no advice, and in the ledgers of earlier releases. The text is then shown as it is.
    parts: tuple[NoticePart, ...] = Field(default=(), exclude_if=lambda parts: not parts)

    @classmethod
    def of(cls, notice: Notice) -> Self:
        has_advice = not all(isinstance(part, str) for part in notice.parts)
        return cls(text=str(notice), parts=notice.parts if has_advice else ())

    @property
    def notice(self) -> Notice:
        return Notice(*self.parts or [self.text])
