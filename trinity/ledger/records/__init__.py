"""The types of what a run stores, shared by the stages that write them and the reports that read them.

The ledgers of every release must still load. So no field is renamed or removed, and a new one has a default.
"""

from typing import Literal, Self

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


class Stop(Record):
    """Why a stage ended without its seal. It holds for as long as it is the last event of the ledger."""

    cause: Literal["error", "cap", "user"] = "error"
    text: str = ""


#: Once a model has billed more than was reserved, each of its calls reserves this many times that bill.
OVERRUN_MARGIN = 2


def overrun_warning(model: str, billed: float, reserved: float) -> str:
    return (
        f"A reply of {model} cost ${billed:.4f}, where ${reserved:.4f} was reserved: the server bills more than its "
        f"price and the request's limits allow. Its later calls reserve {OVERRUN_MARGIN} times the largest such bill."
    )
