"""A proposer that looks before it writes: a conversation in which the author reads with tools, tries, and submits."""

from trinity.core.data import compact
from trinity.core.messages import Message
from trinity.core.model import Address, Reply
from trinity.core.prompts import render
from trinity.core.text import clip
from trinity.harness.agent import DEFAULT_SYSTEM_PROMPT
from trinity.harness.hooks import MAX_NOTE_CHARS, TOOL_CALLS_PER_STEP
from trinity.harness.host_calls import FOLDS, MODULE_ASKS_PER_STEP, MOST_EXAMPLES, MOST_FITTED_MB, SEARCHES_PER_CALL
from trinity.harness.starters import starters
from trinity.runtime.context import Context
from trinity.stages.analyse import CHARS_PER_TOKEN
from trinity.stages.train.archive import TrainingCandidate
from trinity.stages.train.proposers.dossier import Dossier, Suggestion
from trinity.stages.train.proposers.drafts import AuthorMove, Look, drafted
from trinity.stages.train.proposers.looks import Desk
from trinity.stages.train.proposers.rehearsal import Rehearsals

MOST_TURNS = 8
_CANDIDATES_LISTED = 40


async def read_and_write(context: Context, address: Address, dossier: Dossier) -> Suggestion | None:
    """Return the change that the author submits. One that fails its checks goes back to it while turns are left."""
    project, desk, rehearsals = context.project, Desk(context.project, dossier), Rehearsals(context, dossier)
    room = project.authoring.reading_tokens * CHARS_PER_TOKEN
    bases = {str(each.number): each for each in dossier.standings.candidates}
    wanted = AuthorMove.within(bases=bases, code_chars=project.authoring.code_chars)
    prompt, earlier, suggestion = _opening(context, dossier, desk, room // 2), list[Message](), None
    for turn in range(1, MOST_TURNS + 1):
        images, desk.images = desk.images, []
        move = await context.authors.ask(
            address.at(turn=turn),
            "author",
            prompt,
            wanted,
            images=images,
            earlier=earlier,
            purpose="change the harness",
        )
        if move is None or move.action == "stop":
            break
        earlier += [Message.user(prompt, map(context.journal.artifacts.get, images))]
        earlier += [Message.assistant(Reply.of(compact(move.as_written)))]
        left = max(room - sum(len(message.text) for message in earlier), 0)
        answers = [f"## {look.tool} {look.argument}\n{desk.answer(look)}" for look in move.looks if left]
        if move.action != "look":
            draft, problem = await _checked(context, dossier, move, bases[move.base])
            suggestion = draft if move.action == "submit" else suggestion
            if problem is None and move.action == "submit":
                break
            trial = (
                await _tried(address.at(turn=turn), rehearsals, desk, draft) if draft and left and not problem else ""
            )
            answers.append(
                f"## Your change\n{f'It cannot be used: {problem}.' if problem else 'It passes the checks.'}\n{trial}"
            )
        elif not left:
            break
        text = "\n\n".join(answers)
        # The verdict on a change is given even when nothing more may be read.
        text = text if len(text) <= left or not left else f"{text[:left]}\n(Cut: your reading is used up.)"
        prompt = render(
            __package__, "turn", text=text, turns=MOST_TURNS - turn, tokens=max(left - len(text), 0) // CHARS_PER_TOKEN
        )
    return suggestion


async def _tried(address: Address, rehearsals: Rehearsals, desk: Desk, draft: Suggestion) -> str:
    old, new = draft.parent.harness, draft.harness
    scored = await rehearsals.report(address, old, new)
    unscored = new.model_copy(update={"modules": [each for each in new.modules if not (scored and each.hook == "act")]})
    return "\n".join(filter(None, [scored, await desk.trial(old, unscored)]))


async def _checked(
    context: Context, dossier: Dossier, move: AuthorMove, base: TrainingCandidate
) -> tuple[Suggestion | None, str | None]:
    """Return the move's change, and why it cannot be played."""
    own = dossier.prompts[dossier.tasks[0].id]
    try:
        harness = drafted(
            move,
            base.harness,
            DEFAULT_SYSTEM_PROMPT if own is None else own,
            dossier.node.id,
            offers_starters=context.project.training.starters,
        )
    except ValueError as error:
        return None, str(error)
    harness = dossier.with_examples(base.harness, harness)
    return Suggestion(base, harness, move.summary), (await dossier.screen(base.harness, harness)).problem


def _opening(context: Context, dossier: Dossier, desk: Desk, room: int) -> str:
    """The first prompt. What does not fit in about `room` characters is left for the author to look up."""
    project, agents, traces = context.project, list[str](), list[str]()
    tasks = dict.fromkeys([*(each.task for each in dossier.fresh), *(task.id for task in dossier.tasks)])
    private = dossier.screen.private
    for task in tasks:
        if not agents or sum(map(len, agents)) < room // 2:
            agents.append(desk.answer(Look(tool="agent", argument=task)))
    for episode in dossier.fresh:
        if not traces or sum(map(len, traces)) < room // 2:
            trace = desk.trace(episode)
            traces.append(
                trace if len(trace) < room // 2 else f"{clip(trace, room // 2)}\n(Look it up to read it whole.)"
            )
    return render(
        __package__,
        "author",
        project=project,
        dossier=dossier,
        capability=dossier.analysis.capability_of(dossier.node),
        behaviours=[each for each in dossier.analysis.behaviours if each.accepted and each.task in tasks],
        agents=agents,
        unlisted=[*tasks][len(agents) :],
        traces=traces,
        written=sum(each.model_written for each in dossier.bank.cases),
        failures=desk.failures(),
        candidates=[*map(desk.standing, dossier.candidates[-_CANDIDATES_LISTED:])],
        harness=dossier.leader.harness,
        starters=[
            each for each in starters() if project.training.starters and not (private and each.module.reads_examples)
        ],
        private=private,
        limits={
            "turns": MOST_TURNS,
            "asks": MODULE_ASKS_PER_STEP,
            "examples": MOST_EXAMPLES,
            "searches": SEARCHES_PER_CALL,
            "folds": FOLDS,
            "fitted_mb": MOST_FITTED_MB,
            "tool_calls": TOOL_CALLS_PER_STEP,
            "note_chars": MAX_NOTE_CHARS,
        },
    )
