"""Running a module's `fit` over the solved cases once, and keeping the result for every later call in this process."""

import asyncio
from pathlib import Path
from weakref import WeakValueDictionary

from pydantic import JsonValue

from trinity.core.data import JsonObject, digest, seed_for
from trinity.harness.examples import ExampleBank
from trinity.sandbox.cells import Cell, SandboxFault

FOLDS, MOST_FITTED_MB = 5, 16
#: A result is kept as base64 text. It leaves the sandbox in pieces, each within the limit on one call's output.
_MOST_CHARS, _PIECE_CHARS, _KEPT_CHARS = MOST_FITTED_MB * 1_000_000 * 4 // 3, 900_000, 256_000_000
_GUEST = Path(__file__).with_name("fitting_guest.py").read_text()

_kept: dict[str, str] = {}
_under_way: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str], asyncio.Lock] = WeakValueDictionary()


class Fit:
    """One module's fit for one case. A case that is itself solved gets a fit without its fold, and so without it."""

    def __init__(self, source: str, parameters: JsonValue, bank: ExampleBank | None, case: str | None) -> None:
        self._source, self._parameters, self._bank = source, parameters, bank or ExampleBank(cases=())
        self._fold = _fold_of(case) if case in self._bank.case_ids else None
        self._key = digest([source, parameters, self._bank.id, self._fold])

    async def result(self, cell: Cell) -> str:
        """The result as a pickle, which only the sandbox may load. Raises SandboxFault."""
        if found := _kept.get(self._key):
            return found
        # A borrowed cell is taken at its first use. Whoever fits must have one already, since the others hold theirs.
        await self._piece(cell, 0)
        async with _under_way.setdefault((asyncio.get_running_loop(), self._key), asyncio.Lock()):
            return _kept.get(self._key) or self._keep(await self._fitted(cell))

    def forget(self) -> None:
        _kept.pop(self._key, None)

    async def _fitted(self, cell: Cell) -> str:
        cases: list[JsonValue] = [each.shown() for each in self._bank.cases if _fold_of(each.case) != self._fold]
        job: JsonObject = {"source": self._source, "examples": cases, "parameters": self._parameters}
        try:
            size, _ = await cell.run(_GUEST, job, None)
        except SandboxFault as fault:
            raise type(fault)(f"{fault}, in its fit") from None
        if not isinstance(size, int) or size > _MOST_CHARS:
            raise SandboxFault(f"was stopped: what its fit returns may take {MOST_FITTED_MB} MB")
        return "".join([await self._piece(cell, start) for start in range(0, size, _PIECE_CHARS)])

    @staticmethod
    async def _piece(cell: Cell, start: int) -> str:
        return str((await cell.run(_GUEST, {"start": start, "end": start + _PIECE_CHARS}, None))[0])

    def _keep(self, result: str) -> str:
        _kept[self._key], room = result, _KEPT_CHARS
        for key, text in reversed([*_kept.items()]):  # A copy, since each loaded export has a thread of its own.
            if (room := room - len(text)) < 0:
                _kept.pop(key, None)
        return result


def _fold_of(case: str | None) -> int:
    return seed_for("fold", case) % FOLDS
