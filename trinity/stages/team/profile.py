"""Each member alone on the training cases: what it wins, what it costs, and how much a choice among them could gain."""

from functools import partial

from trinity.core.notices import Command, Notice
from trinity.harness.teams.crew import alone
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.results import Profile, mean_usd, oracle, success
from trinity.runtime.context import Context
from trinity.runtime.watchdog import Halted
from trinity.stages.team.episodes import TeamEpisodes
from trinity.stages.team.pool import roster_of, training_cases

#: If the oracle leads the best member by less than this, no leader could show a gain.
_LEAST_LEAD = 0.03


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
        raise Halted(Notice("No case could be played by every member. See ", Command("metrics"), "."))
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
