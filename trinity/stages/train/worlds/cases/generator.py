"""Running the Creator's program, which lists or generates its cases."""

from pathlib import Path

from pydantic import Field, JsonValue

from trinity.core.data import JsonObject, Record
from trinity.core.text import explain
from trinity.sandbox.cells import Sandbox, SandboxFault

CASE_BYTES = 500_000
_GUEST = Path(__file__).with_name("guest.py").read_text()


class WrittenCase(Record):
    #: What the case is meant to try, in the Creator's words. Many cases share one.
    aspect: str = Field(min_length=1, max_length=100)
    case: JsonObject
    #: The actions that the Creator says will win, if it gave any.
    solution: tuple[JsonValue, ...] = ()


class _CasePage(Record):
    cases: tuple[WrittenCase | None, ...]
    more: bool


async def generate(sandbox: Sandbox, source: str, most: int) -> list[WrittenCase]:
    """Return the program's first `most` cases. Raises SandboxFault."""
    if (cases := await _run(sandbox, source, most)) != await _run(sandbox, source, most):
        raise SandboxFault("gave other cases when it was run again; use no clock and no unseeded chance")
    return cases


async def _run(sandbox: Sandbox, source: str, most: int) -> list[WrittenCase]:
    cases: list[WrittenCase] = []
    while True:
        inputs: JsonObject = {"source": source, "start": len(cases), "most": most, "page_bytes": CASE_BYTES}
        async with sandbox.cell() as cell:
            output, _ = await cell.run(_GUEST, inputs, None)
        try:
            page = _CasePage.model_validate(output)
        except ValueError as error:
            raise SandboxFault(f"gave something else than cases: {explain(error).partition(': ')[2]}") from None
        if None in page.cases:
            raise SandboxFault(f"gave a case that is empty, or larger than {CASE_BYTES:,} bytes")
        cases += filter(None, page.cases)
        if not (page.more and page.cases) or len(cases) >= most:
            return cases[:most]
