"""Running a harness's modules through one episode. The host keeps their carries and chooses what they see."""

import contextlib
from collections.abc import AsyncIterator

from pydantic import JsonValue

from trinity.core.data import JsonObject, Record, clip, compact
from trinity.core.driver import Observation
from trinity.core.sandbox import Cell, Sandbox, SandboxFault
from trinity.harness.module import Harness, Module

MAX_NOTE_CHARS = 4000


class ModuleFault(Exception):
    """A module crashed or broke a limit. It counts against its harness."""


class Note(Record):
    """What a module said."""

    module: str
    text: str


class Runner:
    def __init__(self, harness: Harness, cell: Cell | None) -> None:
        self.harness, self._cell = harness, cell
        self._carries: dict[str, JsonValue] = {}
        self._history: list[JsonValue] = []
        self._public: JsonObject = {"last_action": None, "history": self._history}
        self._text = ""

    async def advise(self, observation: Observation, action_schema: JsonObject) -> list[Note]:
        """Begin a step."""
        self._text = observation.text
        if self._cell is not None:
            self._public |= {"observation": observation.as_json(), "action_schema": action_schema, "proposal": None}
        return await self._run_all("advise")

    async def veto(self, proposal: JsonValue) -> list[Note]:
        self._public["proposal"] = proposal
        return await self._run_all("veto")

    def took(self, action: JsonValue) -> None:
        """End a step."""
        self._public["last_action"] = action
        self._history.append({"text": self._text, "action": action})

    async def _run_all(self, hook: str) -> list[Note]:
        outputs = [(module, await self._run(module)) for module in self.harness.modules if module.hook == hook]
        return [Note(module=module.id, text=_as_text(output)) for module, output in outputs if output not in (None, "")]

    async def _run(self, module: Module) -> JsonValue:
        assert self._cell is not None
        inputs = {name: self._public[name] for name in module.inputs} | {"parameters": module.parameters}
        try:
            output, carry = await self._cell.run(module.source, inputs, self._carries.get(module.id))
        except SandboxFault as fault:
            raise ModuleFault(f"the module {module.id} {fault}") from None
        if module.kind == "memory":
            self._carries[module.id] = carry
        return output


def _as_text(output: JsonValue) -> str:
    return clip(output if isinstance(output, str) else compact(output), MAX_NOTE_CHARS)


@contextlib.asynccontextmanager
async def running(harness: Harness, sandbox: Sandbox) -> AsyncIterator[Runner]:
    """A runner for one episode, with a cell of its own if the harness has any code."""
    has_code = any(module.source for module in harness.modules)
    async with sandbox.cell() if has_code else contextlib.nullcontext() as cell:
        yield Runner(harness, cell)


async def failed_example(module: Module, sandbox: Sandbox) -> str | None:
    """The first of its examples that a module's function gets wrong, or None."""
    async with sandbox.cell() as cell:
        for number, example in enumerate(module.examples, 1):
            try:
                output, _ = await cell.run(
                    module.source, {"parameters": module.parameters} | example.inputs, example.carry
                )
            except SandboxFault as fault:
                return f"on example {number} it {fault}"
            if output != example.output:
                return f"on example {number} it gave {_as_text(output)}, not {_as_text(example.output)}"
    return None
