"""The proposer for an author that writes code: a short conversation, in which it may look and try before it submits."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import get_args

from trinity.config.project import Project
from trinity.core.data import compact
from trinity.core.messages import Message
from trinity.core.model import Address, Reply
from trinity.core.prompts import render
from trinity.harness.examples import ExampleBank
from trinity.harness.hooks import HOOKS, BasicHook, Hook
from trinity.harness.host_calls import FOLDS, MAX_EXAMPLES, MAX_FITTED_MB, MODULE_ASKS_PER_STEP, SEARCHES_PER_CALL
from trinity.harness.members import OWN
from trinity.harness.module import BasicInput, Input
from trinity.harness.starters import Starter
from trinity.ledger.records.episodes import MemberRecords
from trinity.models.structured import ReplyFormat
from trinity.runtime.context import Context
from trinity.stages.analyse import CHARS_PER_TOKEN
from trinity.stages.train.proposers import ProposalRequest, ProposedChange
from trinity.stages.train.proposers.moves import (
    LEAST_EXAMPLES,
    MOST_MODULE_EXAMPLES,
    AuthorMove,
    HarnessMove,
    ModuleMove,
)
from trinity.stages.train.proposers.picker import MOST_QUOTES, usable_starters
from trinity.stages.train.proposers.reading import AuthorReading
from trinity.stages.train.proposers.tools import PRINTED_CHARS, run_script, try_change

#: Every turn sends the whole conversation again, so there are few.
DRAFT_TURNS, MOST_TURNS = 3, 4
#: The aim for the first request, with its instructions, its schema and its cases.
_FIRST_TOKENS = 6500
_CANDIDATES_LISTED = 20
#: The limits that the prompt states.
_LIMITS = {
    "asks": MODULE_ASKS_PER_STEP,
    "found_examples": MAX_EXAMPLES,
    "searches": SEARCHES_PER_CALL,
    "folds": FOLDS,
    "fitted_mb": MAX_FITTED_MB,
    "quotes": MOST_QUOTES,
    "least_examples": LEAST_EXAMPLES,
    "most_examples": MOST_MODULE_EXAMPLES,
}


async def ask_author(
    context: Context, address: Address, request: ProposalRequest, *, one_module: bool = False
) -> ProposedChange | None:
    """Return the change that the author submits. With `one_module` it may change only one module of the leader."""
    return await _Conversation(context, request, one_module=one_module).run(address)


def form_of_change(
    project: Project,
    starters: Sequence[Starter],
    examples: ExampleBank | None,
    members: MemberRecords | None = None,
    *,
    one_module: bool = False,
) -> str:
    """Explain how a change and its modules are written. `examples` is None if modules may not read any."""
    hooks = {name: HOOKS[name] for name in _hooks(members, one_module=one_module)}
    known = {"project": project, "starters": starters, "examples": examples, "one_module": one_module}
    return render(__package__, "form", limits=_LIMITS, hooks=hooks, members=members, **known)


def move_format(
    project: Project,
    bases: Sequence[int],
    members: MemberRecords | None = None,
    capabilities: Sequence[str] = (),
    *,
    one_module: bool = False,
) -> ReplyFormat[AuthorMove]:
    return (ModuleMove if one_module else HarnessMove).within(
        bases=[*map(str, bases)],
        hooks=_hooks(members, one_module=one_module),
        models=[OWN, *project.pool] if members else [],
        capabilities=capabilities if len(capabilities) > 1 else [],
        inputs=get_args(BasicInput if one_module else Input),
        code_chars=project.authoring.code_chars,
    )


def _hooks(members: MemberRecords | None, *, one_module: bool) -> list[Hook]:
    return [*get_args(BasicHook)] if one_module else [name for name in HOOKS if members or name != "choose"]


class _Conversation:
    def __init__(self, context: Context, request: ProposalRequest, *, one_module: bool) -> None:
        self._context, self._request, self._one_module = context, request, one_module
        offered = usable_starters(context.project, one_module=one_module)
        self._starters = [each for each in offered if not (request.screen.private and each.module.reads_examples)]
        measured = {} if one_module else request.analysis.members
        self._members = {task.id: measured[task.id] for task in request.tasks if measured.get(task.id)}
        bases = [each.number for each in request.bases]
        lacked = [request.node.capability] if one_module else request.nodes_by_capability
        self._capabilities = [each for each in request.analysis.capabilities if each.key in lacked]
        keys = [each.key for each in self._capabilities]
        self._format = move_format(context.project, bases, self._members, keys, one_module=one_module)
        self._reading = AuthorReading(context.project, request)
        self._turns = DRAFT_TURNS if request.draft else MOST_TURNS
        self._messages: list[Message] = []

    async def run(self, address: Address) -> ProposedChange | None:
        prompt, written, submitted = self._opening(), None, None
        for turn in range(1, self._turns + 1):
            if (move := await self._ask(here := address.at(turn=turn), prompt)) is None:
                break
            if move.action == "stop":
                if not (self._request.draft or self._one_module):
                    self._request.stop(move.summary or move.findings)
                return None
            left = max(self._reading.most_chars - sum(len(message.text) for message in self._messages), 0)
            is_last = turn == self._turns or not left
            if move.action == "look":
                if is_last:
                    break
                answer = await self._looked(here, move)
            else:
                written = move if move.has_change or written is None else written
                change, problem = await self._checked(written)
                if move.action == "submit" or is_last:
                    submitted = change
                    # With `one_module` the protocol counts and records rejections, and then asks anew.
                    if change and (problem is None or self._one_module):
                        break
                if change and problem is None:
                    answer = await try_change(self._request, self._reading, change)
                else:
                    answer = f"It cannot be used: {problem}."
            prompt = _reply_to_author(answer, left, self._turns - turn)
        return submitted

    async def _ask(self, address: Address, prompt: str) -> AuthorMove | None:
        context, images = self._context, self._reading.take_images()
        move = await context.authors.ask(
            address, "author", prompt, self._format, images=images, earlier=self._messages, purpose="change the harness"
        )
        if move is not None:
            self._messages.append(Message.user(prompt, map(context.journal.artifacts.get, images)))
            self._messages.append(Message.assistant(Reply.of(compact(move.as_written))))
        return move

    async def _looked(self, address: Address, move: AuthorMove) -> str:
        answers = [self._reading.numbered(number) for number in move.looks]
        if move.python:
            answers.insert(0, await run_script(self._context, address, self._request, self._starters, move.python))
        return "\n\n".join(answers)

    async def _checked(self, move: AuthorMove) -> tuple[ProposedChange | None, str | None]:
        """Return the move's change if it is well formed, and why it cannot be played, if so."""
        try:
            change = move.change(self._request, self._starters)
        except ValueError as error:
            return None, str(error)
        change = replace(change, harness=self._request.with_examples(change.base.harness, change.harness))
        return change, (await self._request.screen(change.base.harness, change.harness)).problem

    def _opening(self) -> str:
        """The first prompt. The agents may take a quarter of the reading, and cases fill what the aim leaves."""
        project, request, reading = self._context.project, self._request, self._reading
        tasks = [*dict.fromkeys([*(each.task for each in request.fresh), *(task.id for task in request.tasks)])]
        agents = [*map(reading.agent, tasks)]
        listed = 1 + sum(chars < reading.most_chars // 4 for chars in accumulate(map(len, agents)))
        examples = None if request.screen.private or self._one_module else request.examples
        instructions = render(
            __package__,
            "author",
            project=project,
            request=request,
            one_module=self._one_module,
            turns=self._turns,
            printed_chars=PRINTED_CHARS,
            form=form_of_change(project, self._starters, examples, self._members, one_module=self._one_module),
            agents=agents[:listed],
            unlisted=tasks[listed:],
            capabilities=self._capabilities,
            behaviours=[each for each in request.analysis.behaviours if each.accepted and each.task in tasks],
            candidates=[*map(reading.candidate_line, request.history[-_CANDIDATES_LISTED:])],
            harness=request.leader.harness,
            played=request.episodes_of(request.leader),
            failures=reading.commonest_losses(),
        )
        room = _FIRST_TOKENS * CHARS_PER_TOKEN - len(instructions) - len(compact(self._format.schema))
        episodes, solved = reading.first_cases(room)
        return f"{instructions}\n\n{render(__package__, 'cases', episodes=episodes, solved=solved)}"


def _reply_to_author(text: str, chars_left: int, turns_left: int) -> str:
    # With nothing left to read, the text is only the objection to a change, which is always given whole.
    if 0 < chars_left < len(text):
        text = f"{text[:chars_left]}\n(Cut: your reading is used up.)"
    return render(__package__, "turn", text=text, turns=turns_left if len(text) < chars_left else 1)
