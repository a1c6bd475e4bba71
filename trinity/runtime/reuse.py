"""The replies that a run paid for before its project was edited."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from trinity.core.data import JsonObject, digest
from trinity.ledger.reader import Reader, reading


class Paid(NamedTuple):
    reply: JsonObject
    usd: float | None
    reserved_usd: float | None


class EarlierReplies:
    """A reply serves only the same request at the same address, so it never stands in for another trial."""

    def __init__(self, stages: Iterable[Path] = ()) -> None:
        """`stages` holds one stage's earlier folders, the oldest first."""
        self._paid: dict[str, Paid] = {}
        for folder in stages:
            with reading(folder) as ledger:
                self._read(ledger)

    def take(self, address: str, request: JsonObject) -> Paid | None:
        return self._paid.pop(digest([address, request]), None) if self._paid else None

    def _read(self, ledger: Reader) -> None:
        calls: dict[str, tuple[str, float | None]] = {}
        for event in ledger.events("call", "reply", "halt"):
            payload: Any = json.loads(event.payload)
            address = payload["address"]
            if event.kind == "call":
                calls[address] = digest([address, payload["request"]]), payload["reserved_usd"]
            elif event.kind == "reply":
                name, reserved = calls[address]
                self._paid[name] = Paid(payload["reply"], payload["usd"], reserved)
            else:
                for _, blamed in (each for each in payload["blamed"] if each[0] == "reply"):
                    self._paid.pop(calls[blamed][0], None)
