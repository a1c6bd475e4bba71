"""The agent: a frozen model inside a harness, asked for one action at a time."""

from collections.abc import Awaitable, Callable, Sequence

from pydantic import JsonValue

from trinity.config.task import AgentConfig
from trinity.core.data import JsonObject, Record, compact
from trinity.core.driver import Observation
from trinity.core.errors import Rejected
from trinity.core.model import REJECTED, PastStep, Reply, Request, Turn
from trinity.core.prompts import render
from trinity.core.tools import tools_in
from trinity.harness.conversation import Conversation
from trinity.harness.formats import Format, JsonFormat, NativeFormat, Query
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
    def __init__(
        self,
        config: AgentConfig,
        runner: Runner,
        actor: Actor,
        call_budget: int | None = None,
        step_tokens: float = 0,
        *,
        native_tools: bool = False,
        recounts: bool = False,
    ) -> None:
        """With `step_tokens`, the actor checks each answer again until it has used that many tokens a step.

        With `recounts`, each request holds the earlier steps as data too.
        """
        self._runner, self._actor, self._call_budget, self._step_tokens = runner, actor, call_budget, step_tokens
        self._config, self._native_tools = config, native_tools
        self._tools = {module.id: module for module in runner.harness.modules if module.hook == "tool"}
        self._conversation = Conversation(config.max_images)
        self._format: Format = JsonFormat({}, {})
        self._system = ""
        self._recounts = recounts
        self._earlier: tuple[PastStep, ...] = ()
        self._schema: JsonObject | None = None
        self._step = self._asks = 0
        self.calls = 0
        #: Read and written. None once a reply has come without its counts.
        self.tokens: int | None = 0

    async def recall(self, step: PastStep) -> None:
        """Go through a step that was decided without this agent. Raises ModuleFault."""
        await self._begin(step.observation, step.action_schema, ())
        self._conversation.hear(Reply(text=compact({"answer": step.action})))
        self._runner.took(step.action)

    async def act(self, observation: Observation, action_schema: JsonObject, told: Sequence[str] = ()) -> Decision:
        """`told` stands before the modules' notes. Raises ModuleFault, and whatever the actor raises."""
        notes = await self._begin(observation, action_schema, told)
        turn = Turn(step=self._step, observation=observation, action_schema=action_schema, earlier=self._earlier)
        vetoes: list[Note] = []
        for ask in range(1, ASKS_PER_STEP + 1):
            action, problem = await self._propose(turn, notes)
            if _is_final(problem):
                break
            # The last word is the actor's.
            objections = await self._runner.veto(action) if problem is None and ask < ASKS_PER_STEP else []
            if problem is None and not objections:
                action = await self._think_again(action, turn)
                self._runner.took(action)
                if self._recounts:
                    self._earlier += (PastStep(observation=observation, action_schema=action_schema, action=action),)
                return Decision(action=action, notes=tuple(notes), vetoes=tuple(vetoes))
            vetoes += objections
            reasons = [problem] if problem else [objection.text for objection in objections]
            turn = turn.model_copy(update={"refusals": (*turn.refusals, *reasons)})
            self._tell("again", reasons=reasons)
        return Decision(notes=tuple(notes), vetoes=tuple(vetoes), problem=problem)

    async def _begin(self, observation: Observation, action_schema: JsonObject, told: Sequence[str]) -> list[Note]:
        self._step, self._asks = self._step + 1, 0
        notes = [Note(module="", text=text) for text in told] + await self._runner.advise(observation, action_schema)
        self._show(observation, action_schema, notes)
        return notes

    async def _propose(self, turn: Turn, notes: list[Note]) -> tuple[JsonValue, str | None]:
        """An action, or why there is none. What the tools say on the way is added to `notes`."""
        while self._call_budget is None or self.calls < self._call_budget:
            left = TOOL_CALLS_PER_STEP - sum(note.query is not None for note in notes)
            schema = self._format.reply_schema(modules_open=left > 0)
            try:
                reply = await self._ask(schema, turn.model_copy(update={"notes": tuple(note.text for note in notes)}))
            except Rejected as rejection:
                return None, f"{REJECTED}: {rejection}"
            try:
                answer = self._format.read(reply, modules_open=left > 0)
            except ValueError as error:
                return None, str(error)
            if not isinstance(answer, Query):
                return answer, None
            notes.append(await self._runner.call(self._tools[answer.module], answer.text))
            self._tell("result", note=notes[-1], more=left > 1)
        return None, OUT_OF_CALLS

    async def _think_again(self, action: JsonValue, turn: Turn) -> JsonValue:
        for _ in range(SECOND_THOUGHTS):
            if self.tokens is None or self.tokens >= self._step_tokens * self._step:
                break
            self._tell("check")
            second, problem = await self._propose(turn, [])
            if _is_final(problem):
                break
            action = action if problem else second
        return action

    def _show(self, observation: Observation, action_schema: JsonObject, notes: list[Note]) -> None:
        earlier = self._format
        if action_schema is not self._schema:
            self._adopt(action_schema)
        stated = self._format.stated
        self._tell(
            "turn",
            *observation.images,
            schema=compact(stated) if stated is not None and (self._step == 1 or stated != earlier.stated) else None,
            text=observation.text,
            data=None if observation.data is None else compact(observation.data),
            notes=notes,
        )

    def _adopt(self, action_schema: JsonObject) -> None:
        native = self._native_tools and bool(tools_in(action_schema)[0])
        self._schema, self._format = action_schema, (NativeFormat if native else JsonFormat)(action_schema, self._tools)
        self._system = render(
            __package__,
            "system",
            own=self._config.system_prompt,
            prompts=[module.prompt for module in self._runner.harness.modules if module.prompt],
            tools={} if native else self._tools,
            most=TOOL_CALLS_PER_STEP,
        )

    def _tell(self, template: str, *images: bytes, **values: object) -> None:
        self._conversation.say(render(__package__, template, native=bool(self._format.tools), **values), *images)

    async def _ask(self, schema: JsonObject | None, turn: Turn) -> Reply:
        request = Request(
            system=self._system,
            messages=tuple(self._conversation.messages),
            reply_schema=schema,
            max_tokens=self._config.max_tokens or DEFAULT_MAX_TOKENS,
            turn=turn,
            tools=self._format.tools,
        )
        self._asks += 1
        reply = await self._actor(request, self._step, self._asks)
        self.calls += 1
        used = reply.usage.input_tokens + reply.usage.output_tokens if reply.usage else None
        self.tokens = None if self.tokens is None or used is None else self.tokens + used
        self._conversation.hear(reply)
        return reply


def _is_final(problem: str | None) -> bool:
    """Asking again cannot help: no call is left, or the request would only grow."""
    return problem is not None and problem.startswith((OUT_OF_CALLS, REJECTED))
