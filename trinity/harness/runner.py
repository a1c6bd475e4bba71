"""Running a harness's modules through one episode. The host keeps their carries and chooses what they see."""

import base64
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from pydantic import JsonValue

from trinity.core.data import JsonObject, Record, compact, legible, sha256
from trinity.core.driver import Observation
from trinity.core.schemas import violation
from trinity.core.text import clip
from trinity.harness.asking import ModuleServices
from trinity.harness.module import Harness, Hook, Module
from trinity.sandbox.cells import Cell, Sandbox, SandboxFault

MAX_NOTE_CHARS = 4000


class ModuleFault(Exception):
    """A module crashed or broke a limit. It counts against its harness."""


class Note(Record):
    """What a module said."""

    module: str
    text: str
    #: What the actor asked, if it called the module as a tool.
    query: str | None = None


class RunnerMemory(NamedTuple):
    """What a runner knows at the end of a step, before it is told the action."""

    carries: dict[str, JsonValue]
    history: tuple[JsonValue, ...]
    seen: str


class Runner:
    def __init__(self, harness: Harness, cell: Cell | None, case: str | None = None) -> None:
        self.harness, self._cell = harness, cell
        self.services = ModuleServices(harness.examples, case)
        self._carries: dict[str, JsonValue] = {}
        self._history: list[JsonValue] = []
        self._public: JsonObject = {"last_action": None, "history": self._history}
        self._observation = Observation()
        self._action_schema: JsonObject = {}

    async def advise(self, observation: Observation, action_schema: JsonObject, *, decided: bool = False) -> list[Note]:
        """Begin a step: run the advise modules, and return their notes. If it is already `decided`, none may ask."""
        self._observation, self._action_schema, self.services.asks_in_step = observation, action_schema, 0
        if self._cell is not None:
            # Hashes tell two pictures apart. Only a module that asks for `images` is sent their pixels.
            seen: JsonObject = {"text": observation.text, "data": observation.data}
            seen["images"] = [sha256(image) for image in observation.images]
            self._public |= {"observation": seen, "action_schema": action_schema, "proposal": None, "query": None}
        return await self._notes(each for each in self.hooked("advise") if not (decided and each.asks))

    async def act(self) -> tuple[JsonValue, list[Note]]:
        """Return the action of the first act module that gives one, with a note of that. Else there is no note."""
        for module in self.hooked("act"):
            if (output := await self._run(module)) is not None:
                self._require_legal(module, output)
                return output, [Note(module=module.id, text=f"chose {_as_text(compact(output))}")]
        return None, []

    async def call(self, tool: Module, query: str) -> Note:
        self._public["query"] = query
        return Note(module=tool.id, text=_as_text(await self._run(tool)), query=query)

    async def veto(self, proposal: JsonValue) -> list[Note]:
        self._public["proposal"] = proposal
        return await self._notes(self.hooked("veto"))

    async def repair(self, proposal: JsonValue, reply: str, problem: str | None) -> tuple[JsonValue, list[Note]]:
        """Pass an action through the repair modules in turn. There is a note for each one that changed it."""
        notes = []
        for module in self.hooked("repair"):
            self._public |= {"proposal": proposal, "reply": reply, "problem": problem}
            if (output := await self._run(module)) is None or (problem is None and output == proposal):
                continue
            self._require_legal(module, output)
            was = "the invalid reply" if problem else _as_text(compact(proposal))
            notes.append(Note(module=module.id, text=f"changed {was} to {_as_text(compact(output))}"))
            proposal, problem = output, None
        return proposal, notes

    async def trim(self, roles: Sequence[str], texts: list[str]) -> tuple[list[str], list[Note]]:
        """Pass the context's texts through the trim modules in turn. There is a note for each one that changed any."""
        notes = []
        for module in self.hooked("trim"):
            self._public["messages"] = [{"role": role, "text": text} for role, text in zip(roles, texts, strict=True)]
            if (output := await self._run(module)) is None or output == texts:
                continue
            if not isinstance(output, list) or [*map(type, output)] != [str] * len(texts):
                raise ModuleFault(f"the module {module.id} must give one text for each of the {len(texts)} messages")
            before, texts = len("".join(texts)), [*map(str, output)]
            notes.append(Note(module=module.id, text=f"trimmed {before} characters to {len(''.join(texts))}"))
        return texts, notes

    def memory(self) -> RunnerMemory:
        return RunnerMemory({**self._carries}, (*self._history,), self._observation.text)

    def restore(self, memory: RunnerMemory) -> None:
        """Go on from another runner's `memory`, with `took`."""
        self._carries, self._history[:] = {**memory.carries}, memory.history
        self._observation = Observation(text=memory.seen)

    def hooked(self, hook: Hook) -> list[Module]:
        return [module for module in self.harness.modules if module.hook == hook]

    def took(self, action: JsonValue) -> None:
        """End a step by recording the action that was taken."""
        self._public["last_action"] = action
        self._history.append({"text": self._observation.text, "action": action})

    def _require_legal(self, module: Module, action: JsonValue) -> None:
        if illegal := violation(action, self._action_schema):
            raise ModuleFault(f"the module {module.id} gave an illegal action: {illegal}")

    async def _notes(self, modules: Iterable[Module]) -> list[Note]:
        outputs = [(module, _as_text(await self._run(module))) for module in modules]
        return [Note(module=module.id, text=text) for module, text in outputs if text]

    async def _run(self, module: Module) -> JsonValue:
        assert self._cell is not None
        run = partial(self.services.run, self._cell) if module.calls_host else self._cell.run
        try:
            inputs = _inputs(module, self._public, self._observation.images)
            output, carry = await run(module.source, inputs, self._carries.get(module.id))
        except SandboxFault as fault:
            raise ModuleFault(f"the module {module.id} {fault}") from None
        if module.kind == "memory":
            self._carries[module.id] = carry
        return output


def _inputs(module: Module, public: JsonObject, images: Iterable[bytes]) -> JsonObject:
    """Select the inputs that the module declares, and add its parameters."""
    inputs = {name: public.get(name) for name in module.inputs} | {"parameters": module.parameters}
    if "images" in inputs:
        inputs["images"] = [base64.b64encode(image).decode() for image in images]
    return inputs


def _as_text(output: JsonValue) -> str:
    return "" if output is None else clip(output if isinstance(output, str) else compact(output), MAX_NOTE_CHARS)


@contextlib.asynccontextmanager
async def running(harness: Harness, sandbox: Sandbox, case: str | None = None) -> AsyncIterator[Runner]:
    """A runner for one episode of `case`, with a cell of its own if the harness has any code."""
    has_code = any(module.source for module in harness.modules)
    async with sandbox.cell() if has_code else contextlib.nullcontext() as cell:
        yield Runner(harness, cell, case)


async def failed_example(module: Module, sandbox: Sandbox, load: Callable[[str], bytes]) -> str | None:
    """The first of its examples that a module's function gets wrong, or None. `load` finds an image by its hash."""
    async with sandbox.cell() as cell:
        for number, example in enumerate(module.examples, 1):
            names = example.inputs.get("images")
            images = (load(str(name)) for name in names) if isinstance(names, list) else ()
            try:
                output, _ = await cell.run(module.source, _inputs(module, example.inputs, images), example.carry)
            except SandboxFault as fault:
                return f"on example {number} it {fault}"
            if (said := _as_text(output)) != (wanted := _as_text(example.output)):
                return f"on example {number} it gave {legible(clip(said, 400))}, not {legible(clip(wanted, 400))}"
    return None
