"""A world that a model wrote. Its code runs in the sandbox, and the host validates everything that it returns."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from importlib.resources import files
from typing import Any

from pydantic import JsonValue

from trinity.adapters.playable import Asker, Case, stand_in
from trinity.core.data import JsonObject, compact, digest, seed_for
from trinity.core.driver import AgentTurn, Observation, Question, Receipt, Route
from trinity.core.errors import TechnicalFailure
from trinity.core.schemas import require_schema
from trinity.core.text import explain
from trinity.sandbox.cells import Cell, Sandbox, SandboxFault, SandboxTimeout

#: How often one call of a world's function may ask the model.
MAX_WORLD_QUESTIONS = 4
_GUEST = files(__package__).joinpath("coded_guest.py").read_text()


class WorldTimeout(TechnicalFailure):
    """The world's code ran out of time."""


class InvalidWorldOutput(TechnicalFailure):
    """The world's code returned something that it may not."""


class CodedSession:
    def __init__(self, cell: Cell, inputs: JsonObject, asker: Asker, opened: dict[str, Any], state: JsonValue) -> None:
        self._cell, self._inputs, self._asker, self.state = cell, inputs, asker, state
        with _validating("reset"):
            self.observation = _pop_observation(opened)
            self.action_schema = _valid_schema(opened.pop("action_schema", None))
            if opened:
                raise ValueError(f"{next(iter(opened))!r} is not one of its keys")

    async def step(self, action: JsonValue, turn: AgentTurn | None = None) -> Receipt:
        result, self.state = await _call(
            self._cell, self._inputs | {"call": "step", "action": action}, self.state, self._asker
        )
        with _validating("step"):
            observation = _pop_observation(result)
            receipt = Receipt.model_validate(result | {"observation": observation})
            if receipt.action_schema is not None:
                self.action_schema = _valid_schema(receipt.action_schema)
        self.observation = receipt.observation
        return receipt


class CodedWorld:
    """A `Playable`, whose worlds are its settings: one level for each axis."""

    def __init__(self, source: str, sandbox: Sandbox, *, live: bool = False) -> None:
        """The state of a `live` world may be any object, since it stays in the episode's cell."""
        self.source, self._sandbox, self._live = source, sandbox, live

    @contextlib.asynccontextmanager
    async def session(
        self, world: JsonObject, instance: JsonObject, asker: Asker = stand_in
    ) -> AsyncIterator[CodedSession]:
        inputs: JsonObject = {"source": self.source, "settings": world, "live": self._live}
        async with self._sandbox.cell() as cell:
            opened = await _call(cell, inputs | {"call": "reset", "seed": instance["seed"]}, None, asker)
            yield CodedSession(cell, inputs, asker, *opened)

    async def fingerprint(self) -> str:
        return digest(self.source)

    async def manifest(self, world: JsonObject, count: int, seed: int) -> list[JsonObject]:
        return [{"seed": seed_for(seed, index)} for index in range(count)]

    async def case(self, world: JsonObject, instance: JsonObject) -> Case:
        async with self.session(world, instance) as session:
            # Not the images: their bytes depend on the release of Pillow, and the state decides what they show.
            state = [session.observation.text, session.observation.data, session.action_schema, session.state]
            return Case(id=digest(state)[:16], instance=instance)

    async def objections(self, design: JsonObject) -> list[str]:
        return []

    async def materialize(self, design: JsonObject) -> JsonObject:
        return design

    async def routes(self, world: JsonObject, instance: JsonObject) -> list[Route]:
        inputs: JsonObject = {"source": self.source, "settings": world, "live": self._live}
        async with self._sandbox.cell() as cell:
            result, _ = await _call(cell, inputs | {"call": "routes", "seed": instance["seed"]})
        with _validating("routes"):
            return [Route.model_validate({"kind": kind, "actions": route}) for kind, route in result.items() if route]

    async def trial(self, script: str) -> str:
        """Run the world's source and then a script, and return what they print."""
        async with self._sandbox.cell() as cell:
            try:
                printed, _ = await cell.run(_GUEST, {"source": self.source, "call": "trial", "script": script}, None)
            except SandboxFault as fault:
                return f"The script {fault}."
        return str(printed)


async def _call(
    cell: Cell, inputs: JsonObject, carry: JsonValue = None, asker: Asker = stand_in
) -> tuple[dict[str, Any], JsonValue]:
    """Call one of the world's functions, and return its result and the episode's new state.

    Code in the sandbox cannot reach a model. So when it asks one, the call is repeated with the answers so far.
    """
    answers: list[JsonValue] = []
    while True:
        try:
            output, state = await cell.run(_GUEST, inputs | {"answers": answers}, carry)
        except SandboxFault as fault:
            kind = WorldTimeout if isinstance(fault, SandboxTimeout) else TechnicalFailure
            raise kind(f"{inputs['call']} {fault}") from None
        if not isinstance(output, dict) or "asks" not in output:
            break
        if len(answers) == MAX_WORLD_QUESTIONS:
            raise InvalidWorldOutput(f"{inputs['call']} may ask the model {MAX_WORLD_QUESTIONS} times")
        try:
            require_schema((question := Question.model_validate(output["asks"])).reply_schema or {})
        except ValueError as error:
            raise InvalidWorldOutput(f"{inputs['call']} called ask wrongly: {explain(error)}") from None
        answers.append(await asker(question))
    if isinstance(output, dict) and "raised" in output:
        raise TechnicalFailure(f"{inputs['call']} failed: {output['raised']}")
    if not isinstance(output, dict) or not isinstance(result := output.get("result"), dict):
        raise InvalidWorldOutput(f"{inputs['call']} must return a dict")
    return result, state


@contextlib.contextmanager
def _validating(function: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidWorldOutput(f"what {function} returned is not valid: {explain(error)}") from None


def _pop_observation(result: dict[str, Any]) -> Observation:
    """Build the observation, and remove its fields from `result`."""
    fields = {name: result.pop(name) for name in Observation.model_fields if name in result}
    return Observation.model_validate_json(compact(fields))


def _valid_schema(schema: object) -> JsonObject:
    if not isinstance(schema, dict):
        raise ValueError("action_schema must be a JSON Schema, as a dict")
    require_schema(schema)
    return schema
