"""The base class of a stage's result."""

from typing import Literal

from trinity.core.data import Record


class Output(Record):
    version: Literal[1] = 1

    def files(self) -> dict[str, bytes]:
        """The readable files to put beside the ledger, by path."""
        raise NotImplementedError
