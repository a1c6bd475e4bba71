"""Figures in words, the same on a terminal and on a page."""

import math
from collections.abc import Iterator, Sequence

from trinity.core.text import clip, counted, dollars, one_line, printable
from trinity.harness.module import BARE, REWORDINGS
from trinity.ledger.scores import Score, TaskScore
from trinity.reports.training import RacedCandidate, WorldFigures
from trinity.reports.usage import EpisodeCost, Totals

_NAMED = 3


def code(text: object, limit: int = 1000) -> str:
    return f"`{clip(printable(one_line(str(text))), limit).replace('`', chr(39)) or ' '}`"


def spans(sentence: str) -> Iterator[tuple[str, bool]]:
    """Yield each piece of a sentence, and whether it is code."""
    return ((piece, place % 2 == 1) for place, piece in enumerate(sentence.split("`")))


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def named(names: Sequence[str]) -> str:
    """List the first few names as code, and count the others."""
    others = len(names) - _NAMED
    return listed([*(code(name, 40) for name in names[:_NAMED]), *[f"{others} more"] * (others > 0)])


CLAIMS = {
    "better": "The trained agent is better",
    "worse": "The trained agent is worse",
}


def points(share: float) -> str:
    return f"{whole:+d}" if (whole := round(100 * share)) else "0"


def percent(share: float) -> str:
    return f"{share:.0%}"


def race(candidate: RacedCandidate) -> str:
    if candidate.lead is None or candidate.error is None:
        return f"rejected: {candidate.problem}"
    return f"{points(candidate.lead)} (error {round(100 * candidate.error)}) against {candidate.rival}"


def level(score: Score, figure: float) -> str:
    """Format the score's base or trained figure, on its own scale or as a percentage."""
    return _on_scale(score, figure) if score.score_range else percent(figure)


def gain(score: Score, figure: float | None = None) -> str:
    """Format the score's gain, or `figure`, which is one end of the gain's interval."""
    figure = score.gain if figure is None else figure
    if score.score_range is None:
        return points(figure)
    return f"+{text}" if float(text := _on_scale(score, figure)) > 0 else text


def gain_with_unit(score: Score) -> str:
    return gain(score) + (" on a scale of {:g} to {:g}".format(*score.score_range) if score.score_range else " points")


def span(score: Score) -> str:
    return "same agent" if score.same_agent else " to ".join(gain(score, end) for end in score.interval)


def lead(score: Score) -> str:
    return span(score) if score.same_agent else f"{gain(score)} ({span(score)})"


def result(score: Score) -> str:
    base, cases = level(score, score.base), f"on {counted(score.instances, 'sealed case')}"
    if score.same_agent:
        return f"the agent as it is scores {base} {cases}"
    return f"{gain_with_unit(score)} ({span(score)}), from {base} to {level(score, score.trained)} {cases}"


def pass_k(score: TaskScore) -> str:
    if (repeats := score.pass_k) is None:
        return ""
    return f"pass^{repeats.trials} is {percent(repeats.base)} bare and {percent(repeats.trained)} trained"


def _on_scale(score: Score, figure: float) -> str:
    """Format a figure, rounded to about a hundredth of the score's range."""
    return f"{round(figure, 2 - math.floor(math.log10(score.width))) + 0.0:.12g}"


def episode_figures(cost: EpisodeCost) -> dict[str, str]:
    seconds, usd = cost.seconds, None if cost.usd is None else 1000 * cost.usd
    return {
        "dollars per 1,000": f"${usd:,.2f}" if usd and usd >= 0.1 else dollars(usd),
        "latency": "not recorded" if seconds is None else f"{seconds:,.0f} s" if seconds >= 10 else f"{seconds:.2g} s",
        "calls": f"{round(cost.calls, 2):g}",
        "tokens": "unknown" if cost.tokens is None else f"{cost.tokens:,.0f}",
    }


def episode_change(bare: EpisodeCost, trained: EpisodeCost, baseline: str) -> str:
    before, after = episode_figures(bare), episode_figures(trained)
    figures = "; ".join(f"{name} {before[name]} and {after[name]}" for name in before)
    return f"Episodes, {baseline} and trained: {figures}."


def cost(spent: Totals) -> str:
    open_ended = spent.monetary_cost is not None and spent.unknown_cost_bound
    return dollars(spent.monetary_cost) + (" or more" if open_ended else "")


def world_cost(world: WorldFigures) -> str:
    if (spent := world.usage) is None:
        return "nothing"
    tokens = "" if spent.uncounted else f"{spent.input_tokens + spent.output_tokens:,} tokens"
    price = "" if spent.monetary_cost is None else cost(spent)
    return ", ".join(filter(None, [price, counted(spent.calls, "call"), tokens, counted(world.episodes, "episode")]))


def helpers(score: TaskScore) -> str:
    parts = [*(name for name in REWORDINGS if name in score.harness), *score.modules_heard]
    return ", ".join(parts) or ("none (routed bare)" if score.harness == BARE else "none")
