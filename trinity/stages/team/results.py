"""A team's sealed test: every member alone, the plain leaders and the trained ones, on the same cases."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from statistics import fmean

from trinity.config.team import SavedTeam
from trinity.core.concurrency import together
from trinity.core.errors import BadInput
from trinity.core.notices import Command, Notice
from trinity.harness.teams.crew import alone, drawn, majority
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.results import SealedTestUse, TeamResults, setup_of, solo_arm
from trinity.runtime.watchdog import Halted
from trinity.stages.route.test_uses import record_test_use
from trinity.stages.team.episodes import Played
from trinity.stages.team.pool import TaskCase, test_cases
from trinity.stages.team.training_data import TeamTrainingData

#: Plays a test case, under a label.
Contender = Callable[[str, TaskCase], Awaitable[Played]]


async def take_test(
    training: TeamTrainingData,
    handoff: Handoff,
    team: SavedTeam,
    weights: bytes | None,
    contenders: Mapping[str, Contender],
) -> TeamResults:
    """Record the team, then play every arm on the test. A case with a technical failure is left out for all."""
    context, roster = training.player.context, training.roster
    context.watchdog.require_answers()
    cases = await test_cases(context, handoff)
    await context.journal.record("frozen", context.address, {"team": team.label})
    ids = tuple(sorted({case.id for _, case in cases}))
    looks = await record_test_use(
        context, SealedTestUse(training=team.label, setup=setup_of(context.project), cases=ids)
    )
    plain = {"random choice": partial(drawn, context.project.seed), "majority vote": majority}
    plain |= {solo_arm(name): partial(alone, name) for name in roster.names}
    arms = {
        name: lambda label, task_case, leader=leader: training.player.play(label, roster, leader, task_case, "test")
        for name, leader in reversed(plain.items())
    } | dict(contenders)
    context.progress.begin("test", len(arms))
    played = {}
    for name, play in arms.items():
        episodes = partial(together, (play(f"test {name}", task_case) for task_case in cases))
        played[name] = [each.outcome for each in await context.tracker.task(f"test {name}", episodes)]
        context.progress.advance()
    whole = [place for place in range(len(cases)) if all(each[place].won is not None for each in played.values())]
    if not cases:
        raise BadInput("The members' harnesses were trained on every test case. Give the tasks more, or change `seed`.")
    if dropped := sorted({task.id for task, _ in cases} - {cases[place][0].id for place in whole}):
        raise Halted(
            Notice(f"No test case of {dropped[0]} could be played by every arm. See ", Command("metrics"), ".")
        )
    kept = {name: tuple(outcomes[place] for place in whole) for name, outcomes in played.items()}
    members = {name: kept.pop(solo_arm(name)) for name in roster.names}
    leaders = {name: kept[name] for name in [*contenders, *plain] if name in kept}
    calls = fmean(each.calls for each in next(iter(leaders.values()))) / max(
        min(fmean(each.calls for each in outcomes) for outcomes in members.values()), 1
    )
    return TeamResults(
        team=team.model_copy(update={"calls": round(max(calls, 1), 2)}),
        weights=weights,
        members=members,
        leaders=leaders,
        left_out=len(cases) - len(whole),
        left_out_of=tuple(cases[place][0].id for place in sorted({*range(len(cases))} - {*whole})),
        looks=looks,
    )
