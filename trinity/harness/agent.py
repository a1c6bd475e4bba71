"""The built-in agent loop, for drivers. It shows observations to a model, and reads actions from its replies."""

from collections.abc import Sequence
from itertools import zip_longest

from pydantic import Field, JsonValue

from trinity.config.model import ModelConfig
from trinity.config.task import AgentConfig
from trinity.core.data import JsonObject, Record, compact
from trinity.core.driver import AgentTurn, Observation
from trinity.core.errors import Rejected
from trinity.core.messages import Message, ToolCall, ToolResult
from trinity.core.model import REJECTED, PastStep, Reply, Request, Turn
from trinity.core.prompts import render, render_unstripped
from trinity.core.schemas import violation
from trinity.core.text import clip
from trinity.harness.actor import Actor, OutOfCalls, SendToActor
from trinity.harness.formats import Format, Query, format_for, wants_json
from trinity.harness.middleware import ASKS_PER_STEP, Middleware, StepLog
from trinity.harness.runner import Note, Runner

DEFAULT_MAX_TOKENS, DEFAULT_SYSTEM_PROMPT = 4096, "Solve the task."
#: How often the actor may be asked to think again in one step, to use up an allowance of tokens.
MAX_RECHECKS = 32
_REPLY_CHARS = 2000
_NOT_RUN = "This call was not run: after the calls before it, it is no longer allowed."


class Decision(Record):
    action: JsonValue = None
    notes: tuple[Note, ...] = ()
    vetoes: tuple[Note, ...] = ()
    #: The vetoes of this very action, which stood since it was the step's last proposal.
    overruled: tuple[Note, ...] = Field(default=(), exclude_if=lambda notes: not notes)
    #: What act, repair and trim modules did.
    edits: tuple[Note, ...] = Field(default=(), exclude_if=lambda notes: not notes)
    #: Why there is no action, and what the actor said instead.
    problem: str | None = None
    reply: str = Field(default="", exclude_if=lambda text: not text)
    turn: AgentTurn | None = Field(default=None, exclude_if=lambda turn: turn is None)

    @property
    def remarks(self) -> tuple[Note, ...]:
        """All that modules said or changed in this step."""
        return self.notes + self.vetoes + self.overruled + self.edits

    def with_log(self, log: StepLog) -> "Decision":
        names = ("notes", "vetoes", "overruled", "edits")
        return self.model_copy(update={name: tuple(getattr(log, name)) for name in names})


class ActorTraits(Record):
    """What the loop has to know of its model, and how much of it an episode may use."""

    native_tools: bool = False
    is_team: bool = False
    #: For the user's own agent: the model's name, and the protocols in which it takes requests as they are.
    model: str = "model"
    protocols: tuple[str, ...] = ()
    call_budget: int | None = None
    #: The actor checks each answer again until it has used this many tokens a step.
    step_tokens: float = 0

    @classmethod
    def of(cls, config: ModelConfig) -> "ActorTraits":
        return cls(native_tools=config.calls_tools, model=config.model, protocols=config.protocols)


class Agent:
    """Chooses an action for each step. Its requests go through the harness, then the actor's limits, to `send`."""

    def __init__(self, config: AgentConfig, runner: Runner, send: SendToActor, traits: ActorTraits) -> None:
        self._config, self._traits = config, traits
        self.actor = Actor(send, config, traits.call_budget, is_team=traits.is_team)
        self._harness = Middleware(runner, self.actor.complete)
        self._messages: list[Message] = []
        self._earlier: tuple[PastStep, ...] = ()
        self._schema: JsonObject | None = None
        self._format: Format = format_for({}, {}, native=False)
        #: The last reply's calls and what the driver was told of it, and the results that have come so far.
        self._calls: list[ToolCall] = []
        self._turn: AgentTurn | None = None
        self._results: list[ToolResult] = []

    def recall(self, step: PastStep) -> None:
        """Add a step that was decided without this agent."""
        self._messages += [Message.user(self._show(step.observation, step.action_schema), step.observation.images)]
        self._messages += [Message.assistant(Reply.of(compact({"answer": step.action})))]
        self._earlier += (step,)

    async def act(self, observation: Observation, action_schema: JsonObject, told: Sequence[str] = ()) -> Decision:
        """Decide one step. `told` is shown before the modules' notes. Raises ModuleFault, and what `send` raises."""
        decision = self._observe(observation, action_schema, told) or await self._decide(
            Turn(
                step=len(self._earlier) + 1,
                observation=observation,
                action_schema=action_schema,
                notes=tuple(told),
                earlier=self._earlier,
            )
        )
        self._earlier += (PastStep(observation=observation, action_schema=action_schema, action=decision.action),)
        self._turn = decision.turn
        return decision

    def _observe(self, observation: Observation, schema: JsonObject, told: Sequence[str]) -> Decision | None:
        """Add the observation to the messages. Return the last reply's next tool call, if one is left and legal."""
        text = self._show(observation, schema, told)
        if not self._calls:
            self._messages.append(Message.user(text, observation.images))
            return None
        done = len(self._results)
        self._results.append(ToolResult(call_id=self._calls[done].id, text=text, images=tuple(observation.images)))
        if self._turn and done + 1 < len(self._turn.calls) and not violation(self._turn.calls[done + 1], schema):
            return Decision(action=self._turn.calls[done + 1], turn=self._turn.model_copy(update={"index": done + 1}))
        pairs = zip_longest(self._calls, self._results)
        results = tuple(result or ToolResult(call_id=call.id, text=_NOT_RUN) for call, result in pairs)
        self._messages.append(Message(role="user", parts=results))
        self._calls, self._results = [], []
        return None

    def _show(self, observation: Observation, action_schema: JsonObject, told: Sequence[str] = ()) -> str:
        before = self._format.stated
        if action_schema is not self._schema:
            self._schema, self._format = action_schema, format_for(action_schema, {}, native=self._traits.native_tools)
        stated = self._format.stated
        return render_unstripped(
            __package__,
            "turn",
            native=bool(self._format.tools),
            schema=compact(stated) if stated is not None and (not self._earlier or stated != before) else None,
            text=observation.text,
            data=None if observation.data is None else compact(observation.data),
            notes=told,
        )

    async def _decide(self, turn: Turn) -> Decision:
        try:
            for ask in range(1, ASKS_PER_STEP + 1):
                reply, decision = await self._propose(turn)
                if decision.problem is None:
                    decision = await self._recheck(turn, reply, decision)
                if decision.problem is None or max(ask, self._harness.log.proposals) >= ASKS_PER_STEP:
                    break
                turn = turn.model_copy(update={"refusals": (*turn.refusals, decision.problem)})
                self._answer(reply, "again", reasons=[decision.problem])
        except OutOfCalls as error:
            decision = Decision(problem=str(error))
        except Rejected as rejection:
            decision = Decision(problem=f"{REJECTED}: {rejection}")
        return decision.with_log(self._harness.log)

    async def _propose(self, turn: Turn) -> tuple[Reply, Decision]:
        own = self._config.system_prompt
        reply = await self._harness.complete(
            Request(
                system=DEFAULT_SYSTEM_PROMPT if own is None else own,
                messages=tuple(self._messages),
                reply_schema=self._format.reply_schema(modules_open=False),
                max_tokens=self._config.max_tokens or DEFAULT_MAX_TOKENS,
                turn=turn,
                tools=self._format.tools,
            )
        )
        self._messages.append(Message.assistant(reply))
        self._calls = reply.tool_calls
        try:
            actions = [each for each in self._format.read(reply, module_calls=0) if not isinstance(each, Query)]
        except ValueError as error:
            return reply, Decision(problem=str(error), reply=clip(reply.as_written, _REPLY_CHARS))
        more = len(actions) > 1 or (self._calls and reply.answer.strip())
        whole = AgentTurn(text=reply.answer.strip(), calls=tuple(actions)) if more else None
        return reply, Decision(action=actions[0], turn=whole)

    async def _recheck(self, turn: Turn, reply: Reply, decision: Decision) -> Decision:
        """Have the actor check its answer until its allowance of tokens is used. Its last valid answer stands."""
        latest = decision
        for _ in range(MAX_RECHECKS):
            if self.actor.tokens is None or self.actor.tokens >= self._traits.step_tokens * turn.step:
                break
            self._answer(reply, "check")
            # This answer's tool calls now have results, so only its first action can still be run.
            decision = decision.model_copy(update={"turn": None})
            try:
                reply, latest = await self._propose(turn)
            except (OutOfCalls, Rejected):
                break
            decision = decision if latest.problem else latest
        if latest.problem and self._calls:
            self._answer(reply, "stands")
        return decision

    def _answer(self, reply: Reply, template: str, **values: object) -> None:
        text = render(__package__, template, json=wants_json(self._format), **values)
        self._messages.append(Message.answering(reply, text))
        self._calls = []
