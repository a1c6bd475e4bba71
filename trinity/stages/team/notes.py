"""A prompted conductor's notes on its pool: what was measured on each task, and the author's advice from that."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Annotated

from trinity.config.team import Roster, SavedConductor, TaskNote, WorkflowRecord
from trinity.core.concurrency import together
from trinity.core.model import Address
from trinity.core.prompts import render
from trinity.core.text import clip
from trinity.harness.teams.conductor import Workflow, conduct
from trinity.ledger.records.results import Outcome
from trinity.models.structured import AuthorReply, sized
from trinity.stages.team.episodes import Played
from trinity.stages.team.pool import TaskCase
from trinity.stages.team.training_data import TeamTrainingData

_OPENING_CHARS = 300

Tried = list[tuple[Workflow, Outcome]]


class WrittenAdvice(AuthorReply):
    advice: Annotated[str, sized(0, "chars")]


async def learn_notes(training: TeamTrainingData, roster: Roster, conductor: SavedConductor) -> SavedConductor:
    """Improve the profile's notes in rounds. New ones come from half of the cases, and must do better on the rest."""
    context = training.player.context
    tried = [(Workflow.of_one(name), each) for name, outcomes in training.profile.outcomes.items() for each in outcomes]
    conductor = conductor.model_copy(update={"notes": _measured(training, tried)})
    practice, checks = training.cases[: len(training.cases) // 2], training.cases[len(training.cases) // 2 :]
    kept = 0

    async def play(which: SavedConductor, version: int, cases: Sequence[TaskCase]) -> list[Played]:
        return await training.player.play_all(f"notes {version}", roster, partial(conduct, which), cases)

    for number in range(1, context.project.conductor.rounds + 1):
        tried += [each for each in _workflows(await play(conductor, kept, practice)) if each not in tried]
        address = context.address.at(round=number)
        notes = await together(_advised(training, address, note) for note in _measured(training, tried))
        new = conductor.model_copy(update={"notes": tuple(notes)})
        pairs = zip(await play(conductor, kept, checks), await play(new, number, checks), strict=True)
        gains = [training.reward(after.outcome) - training.reward(before.outcome) for before, after in pairs]
        if better := sum(gain for gain in gains if not math.isnan(gain)) > 0:
            conductor, kept = new, number
        context.progress.say(f"The notes of round {number} are {'kept' if better else 'dropped'}")
        context.progress.advance()
    return conductor


def _workflows(played: Sequence[Played]) -> Tried:
    """Pair each scored episode with the workflow of its first answer."""
    first = [(each.answers[0].trace.get("workflow"), each.outcome) for each in played if each.answers]
    return [(Workflow.model_validate(written), each) for written, each in first if written and each.won is not None]


def _measured(training: TeamTrainingData, tried: Tried) -> tuple[TaskNote, ...]:
    groups: dict[str, dict[tuple[str, ...], Tried]] = defaultdict(lambda: defaultdict(list))
    for workflow, outcome in tried:
        known = groups[outcome.task][workflow.workers]
        if all(outcome.case != earlier.case for _, earlier in known):
            known.append((workflow, outcome))
    notes = []
    for task, by_workers in groups.items():
        records = [_workflow_record(training, group) for group in by_workers.values()]
        # Rank as if each had two more losses, so that one lucky episode does not come first.
        records.sort(key=lambda each: -each.reward * each.episodes / (each.episodes + 2))
        opening = training.profile.openings[next(iter(by_workers.values()))[0][1].case]
        notes.append(TaskNote(task=task, opening=clip(opening, _OPENING_CHARS), showings=tuple(records)))
    return tuple(notes)


def _workflow_record(training: TeamTrainingData, group: Tried) -> WorkflowRecord:
    workflow, _ = max(group, key=lambda each: bool(each[1].won))
    return WorkflowRecord(
        workers=workflow.workers,
        wins=sum(bool(outcome.won) for _, outcome in group),
        episodes=len(group),
        reward=round(fmean(training.reward(outcome) for _, outcome in group), 4),
        example=workflow.text,
    )


async def _advised(training: TeamTrainingData, address: Address, note: TaskNote) -> TaskNote:
    context = training.player.context
    chars = context.project.authoring.text_chars
    prompt, wanted = render(__package__, "advice", note=note, chars=chars), WrittenAdvice.within(chars=chars)
    answer = await context.authors.ask(address.at(task=note.task), "author", prompt, wanted)
    return note.model_copy(update={"advice": answer.advice if answer else ""})
