"""The proposer for an author that writes code: a conversation in which it looks things up, tries drafts and submits."""

from collections.abc import Iterable
from dataclasses import replace
from typing import get_args

from trinity.core.data import compact
from trinity.core.messages import Message
from trinity.core.model import Address, Reply
from trinity.core.prompts import render
from trinity.core.text import clip
from trinity.harness.hooks import HOOKS, BasicHook
from trinity.harness.host_calls import FOLDS, MAX_EXAMPLES, MAX_FITTED_MB, MODULE_ASKS_PER_STEP, SEARCHES_PER_CALL
from trinity.harness.module import BasicInput, Input
from trinity.runtime.context import Context
from trinity.stages.analyse import CHARS_PER_TOKEN
from trinity.stages.train.proposers import ProposalRequest, ProposedChange
from trinity.stages.train.proposers.moves import (
    LEAST_EXAMPLES,
    MOST_MODULE_EXAMPLES,
    AuthorMove,
    HarnessMove,
    Look,
    ModuleMove,
)
from trinity.stages.train.proposers.picker import MOST_QUOTES, usable_starters
from trinity.stages.train.proposers.tools import DraftTrials, Lookups

MOST_TURNS = 8
_CANDIDATES_LISTED = 40
#: The limits that the prompt states.
_LIMITS = {
    "turns": MOST_TURNS,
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


class _Conversation:
    def __init__(self, context: Context, request: ProposalRequest, *, one_module: bool) -> None:
        self._context, self._request, self._one_module = context, request, one_module
        offered = usable_starters(context.project, one_module=one_module)
        self._starters = [each for each in offered if not (request.screen.private and each.module.reads_examples)]
        self._hooks = {name: HOOKS[name] for name in get_args(BasicHook)} if one_module else HOOKS
        self._lookups = Lookups(context.project, request, self._starters)
        self._trials = DraftTrials(context, request, self._lookups)
        self._reading_chars = context.project.authoring.reading_tokens * CHARS_PER_TOKEN
        self._messages: list[Message] = []

    async def run(self, address: Address) -> ProposedChange | None:
        prompt, submitted = self._opening(), None
        for turn in range(1, MOST_TURNS + 1):
            move = await self._ask(address.at(turn=turn), prompt)
            left = max(self._reading_chars - sum(len(message.text) for message in self._messages), 0)
            if move is None or move.action == "stop" or (move.action == "look" and not left):
                break
            answers = [f"## {look.tool} {look.argument}\n{self._lookups.answer(look)}" for look in move.looks if left]
            if move.action != "look":
                change, problem = await self._checked(move)
                if move.action == "submit":
                    submitted = change
                    # With `one_module` the protocol counts and records rejections, and then asks anew.
                    if change and (problem is None or self._one_module):
                        break
                verdict = f"It cannot be used: {problem}." if problem else "It passes the checks."
                trial = (
                    await self._trials.report(address.at(turn=turn), change) if change and left and not problem else ""
                )
                answers.append(f"## Your change\n{verdict}\n{trial}")
            prompt = _reply_to_author("\n\n".join(answers), left, MOST_TURNS - turn)
        return submitted

    async def _ask(self, address: Address, prompt: str) -> AuthorMove | None:
        context, images = self._context, self._lookups.take_images()
        wanted = (ModuleMove if self._one_module else HarnessMove).within(
            bases=[str(each.number) for each in self._request.bases],
            hooks=self._hooks,
            inputs=get_args(BasicInput if self._one_module else Input),
            code_chars=context.project.authoring.code_chars,
        )
        move = await context.authors.ask(
            address, "author", prompt, wanted, images=images, earlier=self._messages, purpose="change the harness"
        )
        if move is not None:
            self._messages.append(Message.user(prompt, map(context.journal.artifacts.get, images)))
            self._messages.append(Message.assistant(Reply.of(compact(move.as_written))))
        return move

    async def _checked(self, move: AuthorMove) -> tuple[ProposedChange | None, str | None]:
        """Return the move's change if it is well formed, and why it cannot be played, if so."""
        try:
            change = move.change(self._request, self._starters)
        except ValueError as error:
            return None, str(error)
        change = replace(change, harness=self._request.with_examples(change.base.harness, change.harness))
        return change, (await self._request.screen(change.base.harness, change.harness)).problem

    def _opening(self) -> str:
        """The first prompt. Agents and episodes each get a quarter of the reading, and the rest can be looked up."""
        request, lookups, most_chars = self._request, self._lookups, self._reading_chars // 4
        tasks = [*dict.fromkeys([*(each.task for each in request.fresh), *(task.id for task in request.tasks)])]
        agents = _as_many_as_fit((lookups.answer(Look(tool="agent", argument=task)) for task in tasks), most_chars)
        traces = [
            each if len(each) < most_chars else f"{clip(each, most_chars)}\n(Look it up to read it whole.)"
            for each in _as_many_as_fit(map(lookups.trace, request.fresh), most_chars)
        ]
        return render(
            __package__,
            "author",
            project=self._context.project,
            request=request,
            one_module=self._one_module,
            private=request.screen.private,
            limits=_LIMITS,
            hooks=self._hooks,
            starters=self._starters,
            generated=sum(each.model_written for each in request.examples.cases),
            agents=agents,
            unlisted=tasks[len(agents) :],
            capability=request.analysis.capability_of(request.node),
            behaviours=[each for each in request.analysis.behaviours if each.accepted and each.task in tasks],
            candidates=[*map(lookups.candidate_line, request.history[-_CANDIDATES_LISTED:])],
            harness=request.leader.harness,
            failures=lookups.commonest_losses(),
            traces=traces,
        )


def _as_many_as_fit(texts: Iterable[str], chars: int) -> list[str]:
    """Take texts until they fill `chars`. No further one is made, since making one marks its case as read."""
    taken = []
    for text in texts:
        taken.append(text)
        if sum(map(len, taken)) >= chars:
            break
    return taken


def _reply_to_author(text: str, chars_left: int, turns_left: int) -> str:
    # With nothing left to read, the text holds only the verdict on a change, which is always given whole.
    if 0 < chars_left < len(text):
        text = f"{text[:chars_left]}\n(Cut: your reading is used up.)"
    tokens_left = max(chars_left - len(text), 0) // CHARS_PER_TOKEN
    return render(__package__, "turn", text=text, turns=turns_left, tokens=tokens_left)
