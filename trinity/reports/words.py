"""Figures in words, the same on a terminal and on a page."""

from trinity.harness.module import BARE
from trinity.reports.scores import Score, TaskScore

CLAIMS = {
    "better": "The trained agent is better",
    "worse": "The trained agent is worse",
    "unclear": "No gain is claimed",
}


def points(share: float) -> str:
    return f"{round(100 * share):+d}"


def percent(share: float) -> str:
    return f"{share:.0%}"


def span(score: Score) -> str:
    return " to ".join(map(points, score.interval))


def dollars(usd: float | None) -> str:
    return "unknown" if usd is None else f"${usd:,.2f}" if usd >= 1 or usd == 0 else f"${usd:.4f}"


def helpers(score: TaskScore) -> str:
    return ", ".join(score.modules_heard) or ("none (routed bare)" if score.harness == BARE else "none")
