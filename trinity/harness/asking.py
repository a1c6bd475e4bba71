"""The host's side of a module's `ask`, `examples` and `fitted`."""

import random
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from trinity.adapters.guesses import STAND_IN, example_of
from trinity.core.data import JsonObject, Record
from trinity.core.schemas import require_schema
from trinity.core.text import explain
from trinity.harness.examples import ExampleBank
from trinity.harness.fitting import Fit
from trinity.sandbox.cells import Cell, SandboxFault

#: For all of a harness's modules together.
MODULE_ASKS_PER_STEP = 8
SEARCHES_PER_CALL, MOST_EXAMPLES, MOST_ASK_TOKENS = 16, 5000, 4096
_MOST_TURNS = 201
_PromptText = Annotated[str, Field(max_length=100_000)]
_GUEST = Path(__file__).with_name("asking_guest.py").read_text()


class ModuleQuestion(Record):
    #: A text, or a whole chat: the user's and the model's turns in alternation, with the user's first and last.
    prompt: _PromptText | Annotated[list[_PromptText], Field(max_length=_MOST_TURNS)]
    reply_schema: JsonObject | None
    #: None is the agent's own limit.
    max_tokens: int | None = Field(ge=1, le=MOST_ASK_TOKENS)
    #: Ask without the episode so far.
    fresh: bool
    system: _PromptText = ""

    @model_validator(mode="after")
    def _is_a_chat(self) -> Self:
        if isinstance(self.prompt, list) and (len(self.prompt) % 2 == 0 or not all(map(str.strip, self.prompt))):
            raise ValueError("a list must hold an odd number of texts, and no empty one")
        if self.system and not self.stands_alone:
            raise ValueError("system needs fresh=True, or a list as the prompt")
        return self

    @property
    def stands_alone(self) -> bool:
        return self.fresh or isinstance(self.prompt, list)

    @field_validator("reply_schema")
    @classmethod
    def _is_a_schema(cls, schema: JsonObject | None) -> JsonObject | None:
        require_schema(schema or {})
        return schema


class ExampleQuery(Record):
    text: str
    most: Annotated[int, Field(ge=1, le=MOST_EXAMPLES)]


AskActor = Callable[[ModuleQuestion], Awaitable[JsonValue]]


async def _stand_in(question: ModuleQuestion) -> JsonValue:
    return STAND_IN if question.reply_schema is None else example_of(question.reply_schema, random.Random(0))


class ModuleServices:
    """Answers the `ask` and `examples` calls of one episode's modules, within their limits."""

    def __init__(self, bank: ExampleBank | None, case: str | None) -> None:
        """`case` is the id of the case being played, which no search returns."""
        self._bank, self._case = bank, case
        #: Without a model, as in a dry run, a stand-in answers.
        self.ask: AskActor = _stand_in
        self.asks_in_step = 0

    async def run(self, cell: Cell, source: str, inputs: JsonObject, carry: JsonValue) -> tuple[JsonValue, JsonValue]:
        """Like `Cell.run`. Raises SandboxFault, and whatever asking the actor raises."""
        answers: list[JsonValue] = []
        searches = 0
        if "fitted" in inputs:
            inputs = inputs | {"fitted": await Fit(source, inputs["parameters"], self._bank, self._case).result(cell)}
        while True:
            result, new_carry = await cell.run(_GUEST, inputs | {"(source)": source, "(answers)": answers}, carry)
            if not isinstance(result, dict):
                raise SandboxFault("gave no output")
            if "output" in result:
                return result["output"], new_carry
            call = _read_call(result.get("call"))
            if isinstance(call, ModuleQuestion):
                self.asks_in_step += 1
                if self.asks_in_step > MODULE_ASKS_PER_STEP:
                    raise SandboxFault(f"was stopped: modules may ask the actor {MODULE_ASKS_PER_STEP} times a step")
                answers.append(await self.ask(call))
            elif (searches := searches + 1) > SEARCHES_PER_CALL:
                raise SandboxFault(f"was stopped: it may search the examples {SEARCHES_PER_CALL} times a call")
            else:
                found = self._bank.search(call.text, call.most, self._case) if self._bank else []
                answers.append([each.shown() | {"similarity": similarity} for each, similarity in found])


def _read_call(call: JsonValue) -> ModuleQuestion | ExampleQuery:
    name, arguments = call if isinstance(call, list) and len(call) == 2 else (None, None)
    try:
        return (ModuleQuestion if name == "ask" else ExampleQuery).model_validate(arguments)
    except ValueError as error:
        raise SandboxFault(f"called {name} wrongly: {explain(error).partition(': ')[2]}") from None
