"""The figures of a team: each member alone, the leaders' test results, and who did what."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean

from duckdb import DuckDBPyConnection

from trinity.core import statistics
from trinity.core.data import CamelCaseRecord
from trinity.ledger.records.results import (
    HINDSIGHT,
    PROMPTED,
    Profile,
    TeamOutcome,
    TeamResults,
    mean_usd,
    oracle,
    solo_arm,
    success,
)
from trinity.ledger.run import TEAMS
from trinity.ledger.scores import Score, score_of
from trinity.reports.verified import VerifiedRun, select


class TeamFigures(CamelCaseRecord):
    """A member alone, a leader or the oracle. Tasks weigh the same."""

    name: str
    success: float
    success_interval: tuple[float, float]
    by_task: dict[str, float]
    #: Means for one episode, as if nothing had been cached.
    usd: float | None
    calls: float


class TeamArm(TeamFigures):
    against_best: Score
    #: The share of the gap from the best member to the oracle that it closes. None if there is no gap.
    gap_closed: float | None
    #: For a conductor: 0 for a malformed workflow, 0.5 for a loss and 1 for a win.
    reward: float | None
    #: How many cases had a malformed workflow.
    malformed: int


class MemberProfile(CamelCaseRecord):
    """Each member alone, and the oracle, on the training cases."""

    cases: int
    members: list[TeamFigures]
    oracle: TeamFigures


class Difficulty(CamelCaseRecord):
    """The test cases that this many members won alone, and what the team did with them."""

    solved_by: int
    cases: int
    success: float
    steps: float
    usd: float | None
    #: By member, the share of the cases that it handled alone.
    alone: dict[str, float]


class Duty(CamelCaseRecord):
    """How often a member took one part in a team, such as that of the verifier."""

    #: The project's role that the team played.
    role: str
    member: str
    part: str
    turns: int


class TeamTest(CamelCaseRecord):
    leader: str
    cases: int
    left_out: int
    #: The best member on these test cases, which makes it the hardest to beat.
    best_member: str
    #: The team's own arm comes first.
    arms: list[TeamArm]
    difficulty: list[Difficulty]
    duties: list[Duty]
    #: The mean reward of each step of GRPO.
    rewards: list[float]


def member_profile(run: VerifiedRun) -> MemberProfile | None:
    if (profile := run.output("profile", Profile)) is None:
        return None
    members, best = [_figures(name, each) for name, each in profile.outcomes.items()], oracle(profile.outcomes)
    return MemberProfile(cases=len(best), members=members, oracle=_figures(HINDSIGHT, best))


def team_tests(run: VerifiedRun) -> list[TeamTest]:
    return [_test(results) for stage in TEAMS if (results := run.output(stage, TeamResults))]


def team_warnings(test: TeamTest) -> Iterator[str]:
    for arm in (arm for arm in test.arms if arm.malformed):
        advice = "warm_up or max_tokens under [conductor.grpo]"
        if arm.name == PROMPTED:
            advice = "team.max_tokens, or choose another conductor.model"
        yield (
            f"In {arm.malformed} of {test.cases} test cases, the {arm.name} wrote a malformed workflow. After two, the "
            f"strongest member answers, and that counts as the team's answer. Raise {advice}."
        )
    if any(arm.name == PROMPTED and arm.success > test.arms[0].success for arm in test.arms):
        yield "The prompted conductor won more cases than the trained one. Its folder is conductor/prompted."


def duties(connection: DuckDBPyConnection) -> list[Duty]:
    """Count each member's turns in the teams that played the project's roles."""
    turns = "SELECT role, member, part, count(*) AS turns FROM teamwork WHERE address NOT LIKE '%/lead=%' GROUP BY ALL"
    return select(connection, Duty, f"FROM ({turns}) ORDER BY ALL")


def _test(results: TeamResults) -> TeamTest:
    members, own = results.members, next(iter(results.leaders.values()))
    best = max(members, key=lambda name: success(members[name]))
    floor, gap = success(members[best]), success(oracle(members)) - success(members[best])
    named = [*results.leaders.items(), *((solo_arm(name), each) for name, each in members.items())]
    # If the results do not say which tasks lost cases, assume the smallest task, where each case weighs most.
    left_out = results.left_out_of or (Counter(each.task for each in own).most_common()[-1][0],) * results.left_out
    arms = [
        TeamArm(
            **dict(_figures(name, outcomes)),
            against_best=_against(members[best], outcomes, () if name == solo_arm(best) else left_out, results.looks),
            gap_closed=(success(outcomes) - floor) / gap if gap > 1e-9 else None,
            reward=_reward(outcomes) if name in results.leaders and "conductor" in name else None,
            malformed=sum(each.malformed for each in outcomes),
        )
        for name, outcomes in [*named, (HINDSIGHT, tuple(oracle(members)))]
    ]
    turns = Counter(turn for each in own for turn in each.turns)
    solved = [sum(bool(each.won) for each in row) for row in zip(*members.values(), strict=True)]
    return TeamTest(
        leader=results.team.leader.kind,
        cases=len(own),
        left_out=results.left_out,
        best_member=best,
        arms=arms,
        difficulty=[
            _difficulty(level, [each for each, count in zip(own, solved, strict=True) if count == level])
            for level in sorted(set(solved), reverse=True)
        ],
        duties=[
            Duty(role="actor", member=member, part=part, turns=count) for (member, part), count in sorted(turns.items())
        ],
        rewards=[*results.rewards],
    )


def _figures(name: str, outcomes: Sequence[TeamOutcome]) -> TeamFigures:
    sizes = Counter(each.task for each in outcomes)
    # Tasks weigh the same, so tasks of unequal sizes are worth fewer cases than they have.
    effective_cases = len(sizes) ** 2 / sum(1 / size for size in sizes.values())
    return TeamFigures(
        name=name,
        success=success(outcomes),
        success_interval=statistics.share_interval(success(outcomes), effective_cases),
        by_task={task: success([each for each in outcomes if each.task == task]) for task in sizes},
        usd=mean_usd(outcomes),
        calls=fmean(each.calls for each in outcomes),
    )


def _against(base: Sequence[TeamOutcome], other: Sequence[TeamOutcome], left_out: Sequence[str], looks: int) -> Score:
    pairs: dict[str, list[tuple[float | None, float | None]]] = {}
    for task in left_out:
        pairs.setdefault(task, []).append((None, None))
    for one, two in zip(base, other, strict=True):
        pairs.setdefault(one.task, []).append((bool(one.won), bool(two.won)))
    return score_of([*pairs.values()], looks)


def _reward(outcomes: Sequence[TeamOutcome]) -> float:
    return fmean(0 if each.malformed else 1 if each.won else 0.5 for each in outcomes)


def _difficulty(level: int, outcomes: Sequence[TeamOutcome]) -> Difficulty:
    steps = [[member for member, part in each.turns if part != "conductor"] for each in outcomes]
    alone = Counter(members[0] for members in steps if len(set(members)) == 1)
    return Difficulty(
        solved_by=level,
        cases=len(outcomes),
        success=fmean(bool(each.won) for each in outcomes),
        steps=fmean(map(len, steps)),
        usd=mean_usd(outcomes),
        alone={member: count / len(outcomes) for member, count in alone.most_common()},
    )
