"""The agent: a frozen model inside a harness, asked for one action at a time."""

from collections.abc import Awaitable, Callable

from pydantic import JsonValue

from trinity.config.project import AgentConfig
from trinity.core.data import JsonObject, Record, compact
from trinity.core.driver import Observation
from trinity.core.model import Message, Reply, Request, Turn
from trinity.core.prompts import render
from trinity.core.schemas import object_of, one_of, violation
from trinity.harness.runner import Note, Runner

DEFAULT_MAX_TOKENS = 4096
#: How often the actor is asked in one step, when its replies are invalid or vetoed.
ASKS_PER_STEP = 3
#: How often it may call a tool in one step, besides.
TOOL_CALLS_PER_STEP = 2
#: How often it may be asked to think again in one step, to use up an allowance of tokens.
SECOND_THOUGHTS = 8
OUT_OF_CALLS = "the budget of model calls ran out"

#: Sends the actor a request, as the given ask of the given step.
Actor = Callable[[Request, int, int], Awaitable[Reply]]


class Decision(Record):
    action: JsonValue = None
    notes: tuple[Note, ...] = ()
    vetoes: tuple[Note, ...] = ()
    #: Why there is no action.
    problem: str | None = None


class Agent:
    """One episode's conversation. It only ever grows, so every provider can reuse its prefix."""

    def __init__(
        self, config: AgentConfig, runner: Runner, actor: Actor, call_budget: int | None = None, step_tokens: float = 0
    ) -> None:
        """With `step_tokens`, the actor checks each answer again until it has used that many tokens a step."""
        self._runner, self._actor, self._call_budget, self._step_tokens = runner, actor, call_budget, step_tokens
        prompts = [module.prompt for module in runner.harness.modules if module.prompt]
        self._tools = {module.id: module for module in runner.harness.modules if module.hook == "tool"}
        self._system = render(
            __package__,
            "system",
            own=config.system_prompt,
            prompts=prompts,
            tools=self._tools,
            most=TOOL_CALLS_PER_STEP,
        )
        self._max_tokens = config.max_tokens or DEFAULT_MAX_TOKENS
        self._messages: list[Message] = []
        self._schema: JsonObject | None = None
        self._step = self._asks = 0
        self.calls = 0
        #: Read and written. None once a reply has come without its counts.
        self.tokens: int | None = 0

    async def act(self, observation: Observation, action_schema: JsonObject) -> Decision:
        """Raises ModuleFault, and whatever the actor raises."""
        self._step, self._asks = self._step + 1, 0
        notes = await self._runner.advise(observation, action_schema)
        self._show(observation, action_schema, notes)
        turn = Turn(step=self._step, observation=observation, action_schema=action_schema)
        vetoes: list[Note] = []
        for ask in range(1, ASKS_PER_STEP + 1):
            action, problem = await self._propose(turn, notes)
            if problem == OUT_OF_CALLS:
                break
            # The last word is the actor's.
            objections = await self._runner.veto(action) if problem is None and ask < ASKS_PER_STEP else []
            if problem is None and not objections:
                action = await self._think_again(action, turn)
                self._runner.took(action)
                return Decision(action=action, notes=tuple(notes), vetoes=tuple(vetoes))
            vetoes += objections
            reasons = [problem] if problem else [objection.text for objection in objections]
            turn = turn.model_copy(update={"refusals": (*turn.refusals, *reasons)})
            self._say(render(__package__, "again", reasons=reasons))
        return Decision(notes=tuple(notes), vetoes=tuple(vetoes), problem=problem)

    async def _propose(self, turn: Turn, notes: list[Note]) -> tuple[JsonValue, str | None]:
        """An action, or why there is none. What the tools say on the way is added to `notes`."""
        while self._call_budget is None or self.calls < self._call_budget:
            left = TOOL_CALLS_PER_STEP - sum(note.query is not None for note in notes)
            tools = [*self._tools] if left else []
            schema = _reply_schema(turn.action_schema, tools)
            reply = await self._ask(schema, turn.model_copy(update={"notes": tuple(note.text for note in notes)}))
            try:
                answer = reply.read(schema)["answer"]
            except ValueError as error:
                return None, str(error)
            if not tools or violation(answer, _tool_call(tools)):
                return answer, None
            notes.append(await self._runner.call(self._tools[answer["call_module"]], answer["query"]))
            self._say(render(__package__, "result", note=notes[-1], more=left > 1))
        return None, OUT_OF_CALLS

    async def _think_again(self, action: JsonValue, turn: Turn) -> JsonValue:
        for _ in range(SECOND_THOUGHTS):
            if self.tokens is None or self.tokens >= self._step_tokens * self._step:
                break
            self._say(render(__package__, "check"))
            second, problem = await self._propose(turn, [])
            action = action if problem else second
        return action

    def _show(self, observation: Observation, action_schema: JsonObject, notes: list[Note]) -> None:
        changed, self._schema = action_schema != self._schema, action_schema
        text = render(
            __package__,
            "turn",
            schema=compact(action_schema) if changed else None,
            text=observation.text,
            data=None if observation.data is None else compact(observation.data),
            notes=notes,
        )
        self._say(text, *observation.images)

    def _say(self, text: str, *images: bytes) -> None:
        self._messages.append(Message(role="user", text=text, images=images))

    async def _ask(self, schema: JsonObject, turn: Turn) -> Reply:
        messages = tuple(self._messages)
        request = Request(
            system=self._system, messages=messages, reply_schema=schema, max_tokens=self._max_tokens, turn=turn
        )
        self._asks += 1
        reply = await self._actor(request, self._step, self._asks)
        self.calls += 1
        used = reply.usage.input_tokens + reply.usage.output_tokens if reply.usage else None
        self.tokens = None if self.tokens is None or used is None else self.tokens + used
        self._messages.append(Message(role="assistant", text=reply.text, thinking=reply.thinking))
        return reply


def _reply_schema(action_schema: JsonObject, tools: list[str]) -> JsonObject:
    """Structured output needs an object at the root, which is also where references look for definitions."""
    hoisted = {key: action_schema[key] for key in ("$defs", "definitions") if key in action_schema}
    action = {key: value for key, value in action_schema.items() if key not in hoisted}
    return object_of(answer={"anyOf": [action, _tool_call(tools)]} if tools else action) | hoisted


def _tool_call(tools: list[str]) -> JsonObject:
    return object_of(call_module=one_of(tools), query={"type": "string"})
