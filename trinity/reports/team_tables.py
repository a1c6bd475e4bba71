"""The tables about teams, the same on a terminal, in a page and in Markdown."""

from collections.abc import Iterator, Sequence

from trinity.ledger.records.teams import solo_arm
from trinity.reports.metrics import RunMetrics
from trinity.reports.tables import Table
from trinity.reports.teams import Duty, MemberProfile, TeamFigures, TeamTest
from trinity.reports.words import lead, percent, points, span

_CLAIMS = {"better": "is better than", "worse": "is worse than", "unclear": "is not shown to differ from"}
_PRICE = "dollars per 1,000 episodes"


def team_tables(run: RunMetrics) -> Iterator[Table]:
    if run.pool:
        yield _pool(run.pool)
    for test in run.teams:
        yield from (_arms(test), _difficulty(test), _duties(f"Who did what for the {test.leader}", test.duties))
    if run.duties:
        yield _duties("Who did what in the teams", run.duties)


def claim(test: TeamTest) -> str:
    own = test.arms[0]
    gain = f"{points(own.against_best.gain)} points, {span(own.against_best)}"
    gain += f", p = {own.against_best.p_value:.2g}" * (own.against_best.verdict == "unclear")
    return f"The {own.name} {_CLAIMS[own.against_best.verdict]} its best member, {test.best_member}: {gain}"


def price(usd: float | None) -> str:
    return "unknown" if usd is None else f"{1000 * usd:,.0f}" if usd >= 1 else f"{1000 * usd:.3g}"


def _pool(pool: MemberProfile) -> Table:
    rows = [
        [each.name, _success(each), price(each.usd), *map(percent, each.by_task.values())]
        for each in [*pool.members, pool.oracle]
    ]
    gain = points(pool.oracle.success - pool.members[0].success)
    return Table(
        f"Each member alone, on {pool.cases} training cases",
        ["member", "success (95%)", _PRICE, *pool.oracle.by_task],
        rows,
        f"A perfect choice for each case would gain {gain} points on {pool.members[0].name}.",
    )


def _arms(test: TeamTest) -> Table:
    conducted, best = test.leader == "conductor", solo_arm(test.best_member)
    rows = [
        [
            *(arm.name, _success(arm), "" if arm.name == best else lead(arm.against_best)),
            *("" if arm.gap_closed is None else percent(arm.gap_closed), price(arm.usd), f"{arm.calls:.2f}"),
            *["" if arm.reward is None else f"{arm.reward:.2f}"] * conducted,
        ]
        for arm in test.arms
    ]
    header = ["arm", "success (95%)", f"against {test.best_member}", "gap closed", _PRICE, "calls an episode"]
    left_out = f" {test.left_out} cases with a technical failure are left out." * bool(test.left_out)
    return Table(
        f"Sealed test of the {test.leader}, on {test.cases} cases",
        header + ["reward"] * conducted,
        rows,
        f"{claim(test)}.{left_out}",
    )


def _difficulty(test: TeamTest) -> Table:
    rows = [
        [
            *(each.solved_by, each.cases, percent(each.success), f"{each.steps:.2f}", price(each.usd)),
            ", ".join(f"{member} {percent(share)}" for member, share in each.alone.items()),
        ]
        for each in test.difficulty
    ]
    header = ["members that win it alone", "cases", "success", "steps", _PRICE, "left to one member"]
    return Table(f"The {test.leader} by difficulty", header, rows)


def _duties(title: str, duties: Sequence[Duty]) -> Table:
    return Table(title, ["role", "member", "part", "turns"], [[*dict(each).values()] for each in duties])


def _success(figures: TeamFigures) -> str:
    return f"{percent(figures.success)} ({' to '.join(str(round(100 * end)) for end in figures.success_interval)})"
