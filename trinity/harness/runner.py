"""Runs a harness's modules in the sandbox, phase by phase, through one episode."""

import base64
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from pydantic import JsonValue

from trinity.core.data import JsonObject, Record, legible, sha256
from trinity.core.driver import Observation
from trinity.core.text import clip
from trinity.harness.hooks import HOOKS, Phase, StepState, note_text
from trinity.harness.host_calls import GUEST_SOURCE, ModuleServices, require_member
from trinity.harness.module import Harness, Module
from trinity.sandbox.cells import Cell, Sandbox, SandboxFault


class ModuleFault(Exception):
    """A module crashed or broke a limit. That counts against its harness."""


class AskSkipped(Exception):
    """Raised by `ask` to stop a module quietly. The module then gives no output, and its carry stays as it was."""


class Note(Record):
    """What a module said or did."""

    module: str
    text: str
    #: What the model asked, if it called the module as a tool.
    query: str | None = None


class RunnerMemory(NamedTuple):
    """What a runner knows once it has observed a step, before any action is chosen."""

    carries: dict[str, JsonValue]
    history: tuple[JsonValue, ...]
    observation: JsonObject
    images: Iterable[bytes]
    last_action: JsonValue


class Runner:
    """Keeps the modules' carries between steps, and gives each module only the inputs that it declares."""

    def __init__(self, harness: Harness, cell: Cell | None, case: str | None = None) -> None:
        """`cell` may be None if the harness has no code. `case` is the id of the case being played, if any."""
        self.harness, self._cell = harness, cell
        self.services = ModuleServices(harness.examples, case)
        self.state = StepState()
        self._carries: dict[str, JsonValue] = {}
        self._images: Iterable[bytes] = ()
        #: The ids of the modules that have called `ask` in this step.
        self.asked: set[str] = set()
        #: By module, the time that its code has taken, without its waits for the model.
        self.module_ns = Counter[str]()

    async def begin_step(self, observation: Observation, schema: JsonObject, *, is_past: bool = False) -> list[Note]:
        """Start a step, and return the notes of its observation phase. Raises ModuleFault.

        In a past step, modules that ask the model are skipped, since their answers could no longer change the action.
        """
        self._observe(observation, schema)
        modules = [module for module in self.harness.modules_at("observation") if not (is_past and module.asks)]
        return await self.run("observation", modules)

    def _observe(self, observation: Observation, schema: JsonObject) -> None:
        """Start a step, and run no module yet."""
        # Hashes are enough to tell two images apart. Only a module that declares `images` is sent the pixels.
        hashes: list[JsonValue] = [*map(sha256, observation.images)] if self._cell else []
        seen: JsonObject = {"text": observation.text, "data": observation.data, "images": hashes}
        self.state = replace(self.state, observation=seen, action_schema=schema, proposal=None, query=None)
        self._images, self.services.asks_in_step, self.asked = observation.images, 0, set()

    async def run(self, phase: Phase, modules: Iterable[Module] | None = None, **inputs: Any) -> list[Note]:
        """Run a phase's modules in turn, or only `modules`, and return their notes. Raises ModuleFault.

        `inputs` are those that `PHASES` lists for the phase. Afterwards `state` holds what the modules made of them.
        """
        self.state = replace(self.state, **inputs) if inputs else self.state
        notes = []
        for module in self.harness.modules_at(phase) if modules is None else modules:
            output = await self._call(module)
            try:
                text = "" if output is None else HOOKS[module.hook].apply(output, self.state)
            except ValueError as error:
                raise ModuleFault(f"the module {module.id} {error}") from None
            notes += [Note(module=module.id, text=text)] if text else []
            if notes and phase in ("decision", "choice"):
                break
        return notes

    async def as_first_step(self, modules: Iterable[Module], observation: Observation) -> list[Note]:
        """Run advising modules as if the episode began now. No carry changes, and asks count towards this step's."""
        first = Runner(self.harness, self._cell)
        first._observe(observation, self.state.action_schema)
        first.services, first.module_ns = self.services, self.module_ns
        return await first.run("observation", modules)

    async def update_carries(self, phase: Phase, **inputs: Any) -> None:
        """Run a phase's memory modules for a step that is already decided. Their outputs are ignored."""
        for module in self.harness.modules_at(phase):
            if module.kind == "memory":
                self.state = replace(self.state, **inputs)
                await self._call(module)

    def end_step(self, action: JsonValue) -> None:
        self.state.last_action = action
        self.state.history.append({"text": self.state.observation.get("text", ""), "action": action})

    def memory(self) -> RunnerMemory:
        state = self.state
        return RunnerMemory({**self._carries}, (*state.history,), state.observation, self._images, state.last_action)

    def restore(self, memory: RunnerMemory, schema: JsonObject) -> None:
        """Continue from a runner's memory. `schema` is that of the step's action."""
        self._carries, self._images = {**memory.carries}, memory.images
        self.state = StepState(memory.observation, schema, memory.last_action, [*memory.history])

    async def _call(self, module: Module) -> JsonValue:
        assert self._cell is not None
        run = partial(self.services.run, self._cell, models=module.models) if module.calls_host else self._cell.run
        inputs, asks_before = _declared_inputs(module, vars(self.state), self._images), self.services.asks_in_step
        began = time.monotonic_ns() - self.services.waited_ns
        try:
            output, carry = await run(module.source, inputs, self._carries.get(module.id))
            if module.when == "choice":
                require_member(output, module.models)
        except SandboxFault as fault:
            raise ModuleFault(f"the module {module.id} {fault}") from None
        except AskSkipped:
            self.services.asks_in_step = asks_before
            self.asked.add(module.id)
            return None
        finally:
            self.module_ns[module.id] += time.monotonic_ns() - self.services.waited_ns - began
        if self.services.asks_in_step > asks_before:
            self.asked.add(module.id)
        if module.kind == "memory":
            self._carries[module.id] = carry
        return output


def _declared_inputs(module: Module, available: Mapping[str, Any], images: Iterable[bytes]) -> JsonObject:
    """Select the inputs that the module declares, and add its parameters."""
    inputs: JsonObject = {name: available.get(name) for name in module.inputs}
    if "images" in inputs:
        inputs["images"] = [base64.b64encode(image).decode() for image in images]
    return inputs | {"parameters": module.parameters}


def sources_of(harness: Harness) -> set[str]:
    """Return all the code that running this harness sends to the sandbox."""
    own = {module.source for module in harness.modules if module.source}
    return own | {GUEST_SOURCE for module in harness.modules if module.calls_host}


@contextlib.asynccontextmanager
async def running(harness: Harness, sandbox: Sandbox, case: str | None = None) -> AsyncIterator[Runner]:
    """Open a runner for one episode of `case`. It gets a sandbox cell of its own if the harness has any code."""
    async with sandbox.cell() if harness.has_code else contextlib.nullcontext() as cell:
        yield Runner(harness, cell, case)


async def failed_example(module: Module, sandbox: Sandbox, load: Callable[[str], bytes]) -> str | None:
    """Describe the first of a module's own examples that it gets wrong, if any. `load` finds an image by its hash."""
    async with sandbox.cell() as cell:
        for number, example in enumerate(module.examples, 1):
            hashes = example.inputs.get("images")
            images = (load(str(name)) for name in hashes) if isinstance(hashes, list) else ()
            inputs = _declared_inputs(module, example.inputs, images)
            try:
                output, _ = await cell.run(module.source, inputs, example.carry)
            except SandboxFault as fault:
                return f"on example {number} it {fault}"
            if (said := note_text(output)) != (wanted := note_text(example.output)):
                return f"on example {number} it gave {legible(clip(said, 400))}, not {legible(clip(wanted, 400))}"
    return None
