"""Each member alone on the training cases: what it wins, what it costs, and how much a choice among them could gain."""

from collections.abc import Mapping, Sequence
from functools import partial
from statistics import fmean

from trinity.core.model import Reply
from trinity.runtime.context import Context
from trinity.runtime.output import Output
from trinity.runtime.watchdog import Halted
from trinity.stages.discover.stage import Handoff
from trinity.stages.team.episodes import Outcome, TeamEpisodes
from trinity.stages.team.pool import roster_of, training_cases
from trinity.teams.plain import alone

#: If the oracle leads the best member by less than this, no leader could show a gain.
_LEAST_LEAD = 0.03


class Profile(Output):
    #: By member, the strongest first. Each has the same cases, in the same order.
    outcomes: dict[str, tuple[Outcome, ...]]
    #: The first observation of each case.
    openings: dict[str, str]
    #: By the hash of the request, so that training does not pay for them again.
    replies: dict[str, Reply]

    def files(self) -> dict[str, bytes]:
        return {"profile.json": self.model_dump_json(indent=1, exclude={"replies"}).encode() + b"\n"}


async def profile(context: Context, handoff: Handoff) -> Profile:
    roster, cases = roster_of(context.project), training_cases(context.project, handoff)
    player = TeamEpisodes(context, {})
    context.progress.begin("profile", len(roster.seats))
    played = {}
    for name in roster.names:
        work = partial(player.play_all, name, roster, partial(alone, name), cases)
        played[name] = await context.tracker.task(f"profile {name}", work)
        context.progress.advance()
    scored = [row for row in zip(*played.values(), strict=True) if all(each.outcome.won is not None for each in row)]
    if not scored:
        raise Halted("No case could be played by every member. See `trinity metrics`.")
    outcomes = {name: tuple(row[place].outcome for row in scored) for place, name in enumerate(played)}
    ranked = sorted(outcomes, key=lambda name: (-success(outcomes[name]), mean_usd(outcomes[name]) or 0))
    best, ceiling = success(outcomes[ranked[0]]), success(oracle(outcomes))
    if ceiling - best < _LEAST_LEAD:
        await context.warn(
            context.address,
            f"There is no success to gain by choosing: {ranked[0]} alone wins {best:.0%}, and a perfect choice for "
            f"each case {ceiling:.0%}. A team could only save money, or gain by working together.",
        )
    openings = {row[0].outcome.case: row[0].opening for row in scored}
    return Profile(outcomes={name: outcomes[name] for name in ranked}, openings=openings, replies=player.replies)


def oracle(outcomes: Mapping[str, Sequence[Outcome]]) -> list[Outcome]:
    """For each case, the cheapest member that won it, or else the cheapest."""
    return [min(row, key=lambda each: (not each.won, each.usd or 0)) for row in zip(*outcomes.values(), strict=True)]


def success(outcomes: Sequence[Outcome]) -> float:
    """Return the share of wins, with every task weighted equally."""
    tasks = dict.fromkeys(each.task for each in outcomes)
    return fmean(fmean(bool(each.won) for each in outcomes if each.task == task) for task in tasks)


def mean_usd(outcomes: Sequence[Outcome]) -> float | None:
    known = [each.usd for each in outcomes if each.usd is not None]
    return fmean(known) if len(known) == len(outcomes) else None
