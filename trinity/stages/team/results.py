"""A team's sealed test: every member alone, the plain leaders and the trained ones, on the same cases."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from statistics import fmean

from pydantic import Field

from trinity.config.saved_team import TEAM_FILE, WEIGHTS_FILE, SavedTeam
from trinity.core.concurrency import together
from trinity.core.data import readable
from trinity.core.errors import BadInput
from trinity.evaluation.test_uses import SealedTestUse, record_test_use, setup_of
from trinity.runtime.output import Output
from trinity.runtime.watchdog import Halted
from trinity.stages.discover.stage import Handoff
from trinity.stages.team.episodes import Outcome, Played
from trinity.stages.team.pool import TaskCase, test_cases
from trinity.stages.team.training_data import TeamTrainingData
from trinity.teams.plain import alone, drawn, majority

#: Plays a test case, under a label.
Contender = Callable[[str, TaskCase], Awaitable[Played]]
PROMPTED = "prompted conductor"


class TeamResults(Output):
    team: SavedTeam
    weights: bytes | None
    #: Both have the same cases, in the same order. The first leader is the team's.
    members: dict[str, tuple[Outcome, ...]]
    leaders: dict[str, tuple[Outcome, ...]]
    left_out: int
    #: The task of each case that was left out.
    left_out_of: tuple[str, ...] = Field(default=(), exclude_if=lambda tasks: not tasks)
    #: Where GRPO trained the team's conductor: the prompted one, and the mean reward of each step.
    prompted: SavedTeam | None = None
    rewards: tuple[float, ...] = ()
    #: How many different tests these cases have served. Every claim is corrected for that number.
    looks: int = Field(default=1, exclude_if=lambda count: count == 1)

    def files(self) -> dict[str, bytes]:
        tested = self.model_dump_json(include={"version", "members", "leaders", "left_out", "rewards"})
        files = {f"team/{TEAM_FILE}": readable(self.team), "test-results.json": tested.encode() + b"\n"}
        files |= {f"team/{WEIGHTS_FILE}": self.weights} if self.weights else {}
        return files | ({f"prompted/{TEAM_FILE}": readable(self.prompted)} if self.prompted else {})


def solo_arm(member: str) -> str:
    return f"{member} alone"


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
        raise Halted(f"No test case of {dropped[0]} could be played by every arm. See `trinity metrics`.")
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
