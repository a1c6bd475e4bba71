"""Trains the Conductor. A prompted one learns notes on its members, and a local one can be trained by GRPO."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Annotated

from trinity.config.model import ModelConfig
from trinity.config.project import Project
from trinity.config.team import Roster, SavedConductor, SavedTeam, TaskNote, WorkflowRecord
from trinity.core.concurrency import together
from trinity.core.errors import BadInput
from trinity.core.model import Address
from trinity.core.prompts import render
from trinity.core.text import clip
from trinity.harness.teams.conductor import Workflow, conduct
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.results import PROMPTED, Profile, TeamOutcome, TeamResults
from trinity.models.providers import Adapter
from trinity.models.structured import AuthorReply, sized
from trinity.runtime.context import Context
from trinity.stages.team.episodes import Played, TaskCase
from trinity.stages.team.grpo import GrpoTraining
from trinity.stages.team.training import Lineup, TeamTraining

TRAINED_MODEL = "trained conductor"
_OPENING_CHARS = 300

#: Workflows that were played, each with the outcome of its episode.
WorkflowOutcomes = list[tuple[Workflow, TeamOutcome]]


class WrittenAdvice(AuthorReply):
    advice: Annotated[str, sized(0, "chars")]


async def train_conductor(context: Context, handoff: Handoff, profile: Profile) -> TeamResults:
    settings, training = context.project.conductor, TeamTraining(context, handoff, profile)
    grpo = settings.grpo
    context.progress.begin("conductor", settings.rounds + (grpo.warm_up + grpo.steps if grpo else 0))
    prompted = await context.tracker.task("learn notes", partial(_learn_notes, training))
    if grpo is None:
        return await training.take_test(prompted, None, {PROMPTED: _lineup(context, prompted)})

    # If the project has a table for the base model, use that one, so that its price applies.
    own = (each for each in context.project.models.values() if (each.provider, each.model) == ("local", grpo.base))
    roster = _with_model(training.roster, TRAINED_MODEL, next(own, ModelConfig(provider="local", model=grpo.base)))
    leader = SavedConductor(model=TRAINED_MODEL, max_tokens=grpo.max_tokens)
    trained = await context.tracker.task("train by GRPO", GrpoTraining(training, roster, leader, grpo).train)
    before, after = (SavedTeam(roster=roster, leader=leader, weights=name) for name in (trained.before, trained.after))
    teams = {"trained conductor": after, "conductor before GRPO": before, PROMPTED: prompted}
    arms = {name: _lineup(context, team) for name, team in teams.items()}
    results = await training.take_test(after, context.journal.artifacts.get(trained.after), arms)
    return results.model_copy(update={"prompted": prompted, "rewards": trained.rewards})


def prompted_model(project: Project) -> str:
    """Return the name of the prompted conductor's model. Raises BadInput if that is a team."""
    name = project.conductor.model or project.model_name("author")
    if project.models[name].provider == "team":
        raise BadInput(f"conductor.model: models.{name} is a team, which cannot conduct another. Name a model.")
    return name


def _with_model(roster: Roster, name: str, config: ModelConfig) -> Roster:
    return roster.model_copy(update={"models": roster.models | {name: config}})


def _lineup(context: Context, team: SavedTeam) -> Lineup:
    assert team.leader.kind == "conductor"
    read = context.journal.artifacts.get
    adapters = {team.leader.model: Adapter(team.weights, partial(read, team.weights))} if team.weights else {}
    return Lineup(team.roster, partial(conduct, team.leader), adapters)


async def _learn_notes(training: TeamTraining) -> SavedTeam:
    """Start with the profile's notes. Each round writes new ones from half the cases, and checks them on the rest."""
    context, settings = training.context, training.context.project.conductor
    name = prompted_model(context.project)
    roster = _with_model(training.roster, name, context.project.models[name])
    tried = [(Workflow.of_one(member), each) for member, own in training.profile.outcomes.items() for each in own]
    best = SavedConductor(
        model=name,
        recursion=settings.recursion,
        notes=_notes_from(training, tried),
        notes_shown=settings.notes,
        max_tokens=roster.max_tokens,
    )
    practice, checks = training.cases[: len(training.cases) // 2], training.cases[len(training.cases) // 2 :]
    best_round = 0

    async def play(conductor: SavedConductor, number: int, cases: Sequence[TaskCase]) -> list[Played]:
        return await training.episodes.play_all(f"notes {number}", roster, partial(conduct, conductor), cases)

    for number in range(1, settings.rounds + 1):
        tried += [each for each in _first_workflows(await play(best, best_round, practice)) if each not in tried]
        address = context.address.at(round=number)
        notes = await together(_with_advice(context, address, note) for note in _notes_from(training, tried))
        new = best.model_copy(update={"notes": tuple(notes)})
        pairs = zip(await play(best, best_round, checks), await play(new, number, checks), strict=True)
        gains = [training.reward(after.outcome) - training.reward(before.outcome) for before, after in pairs]
        if is_better := sum(gain for gain in gains if not math.isnan(gain)) > 0:
            best, best_round = new, number
        context.progress.say(f"The notes of round {number} are {'kept' if is_better else 'dropped'}")
        context.progress.advance()
    return SavedTeam(roster=roster, leader=best)


def _first_workflows(played: Sequence[Played]) -> WorkflowOutcomes:
    """Pair each scored episode with the workflow of its first answer."""
    first = [(each.answers[0].trace.get("workflow"), each.outcome) for each in played if each.answers]
    return [(Workflow.model_validate(written), each) for written, each in first if written and each.won is not None]


def _notes_from(training: TeamTraining, tried: WorkflowOutcomes) -> tuple[TaskNote, ...]:
    """Write a note for each task, which ranks the sequences of workers that were tried on it. A case counts once."""
    groups: dict[str, dict[tuple[str, ...], WorkflowOutcomes]] = defaultdict(lambda: defaultdict(list))
    openings: dict[str, str] = {}
    for workflow, outcome in tried:
        openings.setdefault(outcome.task, clip(training.profile.openings[outcome.case], _OPENING_CHARS))
        group = groups[outcome.task][workflow.workers]
        if all(outcome.case != earlier.case for _, earlier in group):
            group.append((workflow, outcome))
    notes = []
    for task, by_workers in groups.items():
        records = [_record_of(training, group) for group in by_workers.values()]
        # Rank as if each had two more losses, so that one lucky episode does not come first.
        records.sort(key=lambda each: -each.reward * each.episodes / (each.episodes + 2))
        notes.append(TaskNote(task=task, opening=openings[task], showings=tuple(records)))
    return tuple(notes)


def _record_of(training: TeamTraining, group: WorkflowOutcomes) -> WorkflowRecord:
    example, _ = max(group, key=lambda each: bool(each[1].won))
    return WorkflowRecord(
        workers=example.workers,
        wins=sum(bool(outcome.won) for _, outcome in group),
        episodes=len(group),
        reward=round(fmean(training.reward(outcome) for _, outcome in group), 4),
        example=example.text,
    )


async def _with_advice(context: Context, address: Address, note: TaskNote) -> TaskNote:
    chars = context.project.authoring.text_chars
    prompt, wanted = render(__package__, "advice", note=note, chars=chars), WrittenAdvice.within(chars=chars)
    answer = await context.authors.ask(address.at(task=note.task), "author", prompt, wanted)
    return note.model_copy(update={"advice": answer.advice if answer else ""})
