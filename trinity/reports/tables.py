"""A run's modules, scores and spend as tables, the same on a terminal and in Markdown."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from trinity.core.text import clip
from trinity.ledger.records.results import solo_arm
from trinity.ledger.run import STAGES
from trinity.ledger.scores import Score
from trinity.reports.metrics import Metrics, RunMetrics
from trinity.reports.teams import Duty, MemberProfile, TeamFigures, TeamTest
from trinity.reports.training import SearchFigures
from trinity.reports.usage import EpisodeCost, EpisodeTotals, Totals
from trinity.reports.words import (
    cost,
    episode_figures,
    gain,
    helpers,
    lead,
    level,
    pass_k,
    percent,
    points,
    race,
    span,
    world_cost,
)

_CANDIDATES_SHOWN, _CELL_CHARS = 20, 120


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    #: A summary or note, shown below the table.
    remark: str = ""


def changes_table(run: RunMetrics) -> Table:
    rows = [
        [
            *(each.module, each.change, ", ".join(each.tasks), each.wins, each.losses, each.pairs),
            *("dropped" if not each.kept else "kept" if each.pairs else "kept ungated", each.node),
        ]
        for each in run.changes
    ]
    title = "Learnt (each module against the harness without it, on matched pairs of gate instances)"
    return Table(title, ["module", "change", "tried on", "pairs won", "lost", "played", "gate", "tree node"], rows)


def search_tables(search: SearchFigures) -> Iterator[Table]:
    lineage, count = search.lineage, len(search.candidates)
    few = count <= _CANDIDATES_SHOWN
    shown = [each for each in search.candidates if few or each.number in lineage]
    if shown := shown or search.candidates[-_CANDIDATES_SHOWN:]:
        rows = [
            [each.number, each.parent, clip(each.summary, _CELL_CHARS), each.episodes, clip(race(each), _CELL_CHARS)]
            for each in shown
        ]
        remark = "" if few else f"These are {len(shown)} of {count}. The page and the view `candidates` have all."
        yield Table(
            "Candidates (0 is bare)", ["number", "from", "change", "episodes", "lead in its race"], rows, remark
        )
    if search.worlds:
        rows = [
            [each.number, each.task, each.contents, world_cost(each), clip(each.outcome, 3 * _CELL_CHARS)]
            for each in search.worlds
        ]
        yield Table("Worlds", ["number", "task", "holds", "cost", "what came of it"], rows)
    if search.deliveries:
        rows = [
            [", ".join(each.tasks), each.candidate, each.harness, points(each.gain), each.ending]
            for each in search.deliveries
        ]
        header = ["tasks", "candidate", "harness", "estimate", "the search ended because"]
        caution = "Leads and estimates flatter small gains and understate large ones. Only the sealed test measures."
        yield Table("Learnt", header, rows, caution)


def scores_table(run: RunMetrics, overall: Score) -> Table:
    rows = [[score.task_id, score.cohort, *_score(score), helpers(score)] for score in run.scores]
    rows += [["all", name, *_score(score), ""] for name, score in run.cohorts.items() if len(run.cohorts) > 1]
    header = [
        "task",
        "cohort",
        "cases",
        run.baseline,
        "trained",
        "gain",
        "95% interval",
        "verdict",
        "modules that spoke",
    ]
    repeated = "; ".join(f"{score.task_id}: {pass_k(score)}" for score in run.scores if score.pass_k)
    remark = f"{repeated}. That is the share of cases won in every trial." if repeated else ""
    return Table("Sealed test", header, [*rows, ["overall", "", *_score(overall), ""]], remark)


def episode_table(costs: tuple[EpisodeCost, EpisodeCost], overall: Score, baseline: str) -> Table:
    bare, trained = map(episode_figures, costs)
    rows = [[name, *each.values()] for name, each in [(baseline, bare), ("trained", trained)][: 2 - overall.same_agent]]
    return Table("One episode, in the test", ["agent", *bare], rows)


def _score(score: Score) -> list[object]:
    shares = [level(score, score.base), level(score, score.trained)]
    compared = ["", "", "unchanged"] if score.same_agent else [gain(score), span(score), score.verdict]
    return [score.instances, *shares, *compared]


def _trained(score: Score) -> str:
    return level(score, score.trained)


def arms_table(run: RunMetrics) -> Table:
    rows = [
        [
            *(arm.name, len(bare.tasks), _trained(bare.overall)),
            *(_trained(bare.cohorts[name]) if name in bare.cohorts else "" for name in run.cohorts),
            *(lead(each.overall) for each in (bare, arm.against_routed)),
            "unknown" if arm.tokens is None else round(arm.tokens),
        ]
        for arm in run.arms
        if (bare := arm.against_bare)
    ]
    header = [
        "arm",
        "tasks",
        "score" if run.overall and run.overall.graded else "success",
        *run.cohorts,
        f"against {run.baseline}",
        "against routed",
        "tokens an episode",
    ]
    return Table("Arms, on the same cases", header, rows)


def spend_table(metrics: Metrics, by: str = "stage") -> Table:
    spent: Mapping[str, Totals] = getattr(metrics.model_usage, f"by_{by}")
    played: Mapping[str, EpisodeTotals] = getattr(metrics.episodes, f"by_{by}", {})
    names = [name for name in STAGES if name in spent] if by == "stage" else [*spent]
    total = "total" if by in ("stage", "role", "model") else f"total, with or without a {by}"
    rows = [_spend(name, spent[name], played.get(name)) for name in names]
    header = [by, "calls", "uncounted", "input tokens", "cached", "output tokens", "thinking", "searches", "dollars"]
    header += ["episodes", "cost of episodes", "mean score"]
    return Table("Spend", header, [*rows, _spend(total, metrics.model_usage, metrics.episodes)])


def _spend(name: str, spent: Totals, played: EpisodeTotals | None) -> list[object]:
    counted = [spent.input_tokens, spent.cache_read_tokens, spent.output_tokens, spent.thinking_tokens, spent.searches]
    return [
        *(name, spent.calls, spent.unknown_calls, *(["unknown"] * len(counted) if spent.uncounted else counted)),
        cost(spent),
        *((played.episodes, f"{played.cost:g}", _mean_score(played)) if played else ("", "", "")),
    ]


def _mean_score(played: EpisodeTotals) -> str:
    """In percent, if the scores are wins."""
    if played.mean_score is None:
        return ""
    wins = played.won / max(played.episodes - played.failed, 1)
    return percent(wins) if round(wins - played.mean_score, 6) == 0 else f"{played.mean_score:.3g}"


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
