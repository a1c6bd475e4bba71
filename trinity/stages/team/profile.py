"""Each member alone on the training cases: what it wins, what it costs, and how much a choice among them could gain."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from trinity.config.project import Project
from trinity.config.saved_team import Roster
from trinity.core.errors import TrinityError
from trinity.core.model import Reply
from trinity.runtime.context import Context
from trinity.stages.discover.stage import Handoff
from trinity.stages.output import Output
from trinity.stages.team.pool import Entry, roster_of, team_of, training_cases
from trinity.stages.team.trials import Outcome, Trials
from trinity.teams.plain import alone

#: An oracle's lead that is too small for any leader to show.
_NOTHING = 0.03


class Profile(Output):
    #: By member, the strongest first. Each has the same cases, in the same order.
    outcomes: dict[str, tuple[Outcome, ...]]
    #: By case.
    openings: dict[str, str]
    #: By the hash of the request, so that training does not pay for them again.
    replies: dict[str, Reply]

    def files(self) -> dict[str, bytes]:
        return {"profile.json": self.model_dump_json(indent=1, exclude={"replies"}).encode() + b"\n"}


@dataclass(frozen=True)
class Reward:
    """1 for a win, less the price term."""

    per_usd: float = 0

    def __call__(self, outcome: Outcome) -> float:
        """Not a number for a technical failure."""
        return float("nan") if outcome.won is None else outcome.won - self.per_usd * (outcome.usd or 0)


@dataclass(frozen=True)
class Ground:
    """What both kinds of training start from."""

    trials: Trials
    roster: Roster
    profile: Profile
    entries: list[Entry]
    reward: Reward


async def profile(context: Context, handoff: Handoff) -> Profile:
    roster, entries, trials = roster_of(context.project), training_cases(context.project, handoff), Trials(context, {})
    context.progress.begin("profile", len(roster.seats))
    played = {}
    for name in roster.names:
        work = partial(trials.all, name, roster, partial(alone, name), entries)
        played[name] = await context.tracker.task(f"profile {name}", work)
        context.progress.advance()
    scored = [row for row in zip(*played.values(), strict=True) if all(each.outcome.won is not None for each in row)]
    if not scored:
        raise TrinityError("No case could be played by every member. See `trinity metrics`, mend it, and start anew.")
    outcomes = {name: tuple(row[place].outcome for row in scored) for place, name in enumerate(played)}
    ranked = sorted(outcomes, key=lambda name: (-success(outcomes[name]), mean_usd(outcomes[name]) or 0))
    best, ceiling = success(outcomes[ranked[0]]), success(oracle(outcomes))
    if ceiling - best < _NOTHING:
        await context.warn(
            context.address,
            f"There is no success to gain by choosing: {ranked[0]} alone wins {best:.0%}, and a perfect choice for "
            f"each case {ceiling:.0%}. A team could only save money, or gain by working together.",
        )
    openings = {row[0].outcome.case: row[0].opening for row in scored}
    return Profile(outcomes={name: outcomes[name] for name in ranked}, openings=openings, replies=trials.replies)


def ground_of(context: Context, handoff: Handoff, found: Profile) -> Ground:
    roster, played = (
        roster_of(context.project),
        {(each.task, each.case) for each in next(iter(found.outcomes.values()))},
    )
    roster = roster.model_copy(update={"seats": tuple(map(roster.seat, found.outcomes))})
    entries = [(task, case) for task, case in training_cases(context.project, handoff) if (task.id, case.id) in played]
    return Ground(Trials(context, found.replies), roster, found, entries, _reward(context.project, found))


def _reward(project: Project, found: Profile) -> Reward:
    """The price term is `price_weight` for an episode that costs what the dearest member's do."""
    weight, prices = team_of(project).price_weight, [*map(mean_usd, found.outcomes.values())]
    if weight and (None in prices or not any(prices)):
        raise TrinityError("team.price_weight: the profile has no cost for some member. Its model must count tokens.")
    return Reward(weight / max(filter(None, prices)) if weight else 0)


def oracle(outcomes: Mapping[str, Sequence[Outcome]]) -> list[Outcome]:
    """For each case, the cheapest member that won it, or else the cheapest."""
    return [min(row, key=lambda each: (not each.won, each.usd or 0)) for row in zip(*outcomes.values(), strict=True)]


def success(outcomes: Sequence[Outcome]) -> float:
    """Tasks weigh the same."""
    tasks = dict.fromkeys(each.task for each in outcomes)
    return fmean(fmean(bool(each.won) for each in outcomes if each.task == task) for task in tasks)


def mean_usd(outcomes: Sequence[Outcome]) -> float | None:
    known = [each.usd for each in outcomes if each.usd is not None]
    return fmean(known) if len(known) == len(outcomes) else None
