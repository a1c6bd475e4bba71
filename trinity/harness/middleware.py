"""A harness as middleware on an agent's model calls. It takes a request and gives a reply, in runs and exports."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import NamedTuple

from pydantic import JsonValue

from trinity.core.data import compact
from trinity.core.messages import Message, Text, ToolResult
from trinity.core.model import Complete, Reply, Request, Turn
from trinity.core.prompts import render, render_unstripped
from trinity.core.tools import reworded
from trinity.harness.formats import AgentFormat, Format, Query, format_for, wants_json
from trinity.harness.questions import put_to_actor
from trinity.harness.runner import Note, Runner, RunnerMemory

#: How many actions the actor may propose in one step, when its replies are invalid or vetoed. The last stands.
ASKS_PER_STEP = 3
#: How many module calls it may make in one step, in addition.
TOOL_CALLS_PER_STEP = 2
_TRIMMED = "(trimmed)"
_NOT_RUN = "This call was not run, since it came with a call of a module. Make it again if you still want it."


@dataclass
class StepLog:
    """What the harness has done since the agent's last action."""

    notes: list[Note] = field(default_factory=list)
    vetoes: list[Note] = field(default_factory=list)
    #: The vetoes of a proposal that stood, since it was the step's last.
    overruled: list[Note] = field(default_factory=list)
    #: What act, repair and trim modules did.
    edits: list[Note] = field(default_factory=list)
    #: Why each proposal was not used, by the harness or by the agent.
    refusals: list[str] = field(default_factory=list)
    proposals: int = 0


class Checkpoint(NamedTuple):
    """What a harness has added to a conversation, up to its last reply."""

    #: In order: a message of the harness's own, or for one of the agent's, its texts as the model saw them.
    history: tuple[Message | list[str], ...]
    #: How many messages had lost their signed thinking to a trim.
    unsigned: int
    steps: int
    memory: RunnerMemory


class Middleware:
    """Applies a harness to one episode. Each request must extend the one before. The empty harness changes none.

    The model's history also holds the modules' notes, calls and vetoes, which the agent never sees.
    """

    def __init__(self, runner: Runner, model: Complete) -> None:
        self._runner, self._model, self._harness = runner, model, runner.harness
        self._tools = {module.id: module for module in runner.hooked("tool")}
        self._reads_replies = bool(self._tools or runner.hooked("veto"))
        self._history: list[Message] = []
        #: The places in the history of the harness's own messages.
        self._hidden: set[int] = set()
        #: How many of the agent's messages, steps and refusals have been read.
        self._messages = self._steps = self._refusals = self._unsigned = 0
        self.log = StepLog()

    async def complete(self, request: Request) -> Reply:
        """Answer the agent's request through the harness. Raises ModuleFault, and whatever the model raises."""
        turn = request.turn
        assert turn is not None
        if self._harness.is_bare:
            return await self._model(request)
        format_ = self._format(request, turn)
        rewritten = partial(self._rewritten, request, turn, format_)
        self._runner.services.ask = lambda question: put_to_actor(self._model, rewritten(), format_, question)
        await self._read(request, turn)
        while True:
            reply = await self._acted(turn, format_) or await self._model(rewritten())
            reply = await self._repaired(reply, format_) if self._runner.hooked("repair") else reply
            if not self._reads_replies or (answer := await self._intercept(reply, format_)) is None:
                return reply
            self._hidden |= {len(self._history), len(self._history) + 1}
            self._history += [Message.assistant(reply), answer]

    def checkpoint(self) -> Checkpoint:
        history = (each if place in self._hidden else each.texts for place, each in enumerate(self._history))
        return Checkpoint(tuple(history), self._unsigned, self._steps, self._runner.memory())

    def restore(self, checkpoint: Checkpoint, messages: Sequence[Message]) -> None:
        """Go on from a checkpoint. `messages` are the agent's as it sends them now, with any cache marks moved."""
        own = iter(messages)
        for place, saved in enumerate(checkpoint.history):
            self._hidden |= {place} if isinstance(saved, Message) else set()
            message = saved if isinstance(saved, Message) else next(own)
            message = message if isinstance(saved, Message) or saved == message.texts else message.with_texts(saved)
            self._history.append(message.unsigned() if place < checkpoint.unsigned else message)
        self._messages = len(self._history) - len(self._hidden)
        self._unsigned, self._steps = checkpoint.unsigned, checkpoint.steps
        self._runner.restore(checkpoint.memory)

    def _format(self, request: Request, turn: Turn) -> Format:
        descriptions = self._harness.tool_descriptions
        if request.wire is not None:
            return AgentFormat(request, descriptions, self._tools)
        return format_for(reworded(turn.action_schema, descriptions), self._tools, native=bool(request.tools))

    async def _read(self, request: Request, turn: Turn) -> None:
        """Take in the agent's new messages, and add the advice for each new step to that step's observation."""
        new: Sequence[Message] = request.messages[self._messages :]
        new = new if request.wire else self._with_reworded_schemas(new, turn)
        self._history += new
        if turn.step > self._steps:
            self.log, self._refusals = StepLog(), 0
            advice = [await self._advise(turn, step) for step in range(self._steps, turn.step)]
            # The last message shows one step, or one for each tool result. Any earlier steps are long decided.
            self.log.notes += chain(*advice[-max(len(new[-1].only(ToolResult)), 1) :])
            texts = (render_unstripped(__package__, "notes", notes=[note.text for note in notes]) for notes in advice)
            self._history[-len(new) :] = [_with_notes(each, texts) if each.role == "user" else each for each in new]
            if self._runner.hooked("trim"):
                await self._trim()
        self.log.refusals += turn.refusals[self._refusals :]
        self._messages, self._steps, self._refusals = len(request.messages), turn.step, len(turn.refusals)

    def _with_reworded_schemas(self, messages: Sequence[Message], turn: Turn) -> Sequence[Message]:
        """A model without native tools reads their descriptions in the schemas that the messages state."""
        shown = [step.action_schema for step in turn.earlier[self._steps :]] + [turn.action_schema]
        for schema in shown if (descriptions := self._harness.tool_descriptions) else ():
            old, new = compact(schema), compact(reworded(schema, descriptions))
            messages = [each.with_texts(text.replace(old, new) for text in each.texts) for each in messages]
        return messages

    async def _advise(self, turn: Turn, step: int) -> list[Note]:
        """Run the advise modules for one step, counted from 0."""
        if step:
            self._runner.took(turn.earlier[step - 1].action)
        shown = turn.earlier[step] if step < len(turn.earlier) else turn
        return await self._runner.advise(shown.observation, shown.action_schema, decided=shown is not turn)

    async def _trim(self) -> None:
        roles = [message.role for message in self._history for _ in message.texts]
        texts, notes = await self._runner.trim(roles, [text for message in self._history for text in message.texts])
        if notes:
            self.log.edits += notes
            kept = (text if text.strip() else _TRIMMED for text in texts)
            self._history = [message.unsigned().with_texts(kept) for message in self._history]
            self._unsigned = len(self._history)

    def _rewritten(self, request: Request, turn: Turn, format_: Format) -> Request:
        own = self._harness.system_for(request.system)
        prompts = [module.prompt for module in self._harness.modules if module.prompt]
        offered = {} if format_.tools else self._tools
        told = {"notes": (*turn.notes, *(note.text for note in self.log.notes)), "refusals": tuple(self.log.refusals)}
        changes = {
            "system": render(__package__, "system", own=own, prompts=prompts, tools=offered, most=TOOL_CALLS_PER_STEP),
            "messages": tuple(self._history),
            "reply_schema": format_.reply_schema(modules_open=self._calls_left > 0),
            "tools": format_.tools,
            "turn": turn.model_copy(update=told),
        }
        return request.model_copy(update=changes)

    async def _acted(self, turn: Turn, format_: Format) -> Reply | None:
        """The reply that an act module gives in the model's place. Once the model has been heard, it goes on alone."""
        if self.log.refusals or self._calls_left < TOOL_CALLS_PER_STEP:
            return None
        action, notes = await self._runner.act()
        self.log.edits += notes
        # A tool call's id is derived from the reply that it replaces, and must differ from step to step.
        return format_.rewritten(Reply.of(f"step {turn.step}"), [action]) if notes else None

    async def _repaired(self, reply: Reply, format_: Format) -> Reply:
        """Let the repair modules replace each of a reply's actions, or give one for a reply that has none."""
        try:
            asked, problem = format_.read(reply, module_calls=self._calls_left), None
        except ValueError as error:
            asked, problem = [None], str(error)
        actions: list[JsonValue] = [each for each in asked if not isinstance(each, Query)]
        if len(actions) < len(asked):
            return reply
        repaired = [await self._runner.repair(action, reply.as_written, problem) for action in actions]
        self.log.edits += (notes := [note for _, own in repaired for note in own])
        return format_.rewritten(reply, [action for action, _ in repaired]) if notes else reply

    @property
    def _calls_left(self) -> int:
        return TOOL_CALLS_PER_STEP - sum(note.query is not None for note in self.log.notes)

    async def _intercept(self, reply: Reply, format_: Format) -> Message | None:
        """Return the harness's own answer to a reply, or None to pass the reply on to the agent."""
        try:
            asked = format_.read(reply, module_calls=self._calls_left)
        except ValueError as error:
            # Tool modules change the reply format, so the harness reports the error. Otherwise the agent does.
            return self._refuse(reply, format_, [str(error)] if self._tools else [])
        if any(isinstance(each, Query) for each in asked):
            texts = [await self._call(each) if isinstance(each, Query) else _NOT_RUN for each in asked]
            if not format_.tools:
                return Message.answering(reply, texts[0])
            results = zip(reply.tool_calls, texts, strict=True)
            return Message(role="user", parts=tuple(ToolResult(call_id=call.id, text=text) for call, text in results))
        actions: list[JsonValue] = [each for each in asked if not isinstance(each, Query)]
        vetoes = [veto for action in actions for veto in await self._runner.veto(action)]
        (self.log.overruled if self.log.proposals + 1 >= ASKS_PER_STEP else self.log.vetoes).extend(vetoes)
        return self._refuse(reply, format_, [veto.text for veto in vetoes])

    async def _call(self, query: Query) -> str:
        self.log.notes.append(note := await self._runner.call(self._tools[query.module], query.text))
        return render(__package__, "result", note=note, more=self._calls_left > 0)

    def _refuse(self, reply: Reply, format_: Format, reasons: list[str]) -> Message | None:
        """Count one proposal, and ask for another if there are reasons and an ask is left."""
        self.log.proposals += 1
        if not reasons or self.log.proposals >= ASKS_PER_STEP:
            return None
        self.log.refusals += reasons
        return Message.answering(reply, render(__package__, "again", reasons=reasons, json=wants_json(format_)))


def _with_notes(message: Message, advice: Iterator[str]) -> Message:
    """Append one step's advice to each tool result, or else to the last text: each is the observation of one step."""
    observed = message.only(ToolResult) or message.only(Text)[-1:]
    notes = {id(part): note for part in observed if (note := next(advice, ""))}
    if not notes:
        return message
    return message.with_texts(
        _on_a_new_line(part.text, notes.get(id(part), ""))
        for part in message.parts
        if isinstance(part, Text | ToolResult)
    )


def _on_a_new_line(text: str, note: str) -> str:
    return text + "\n" * (bool(note) and not text.endswith("\n")) + note
