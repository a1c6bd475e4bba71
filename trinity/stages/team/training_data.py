"""What the training of either leader starts from, and its reward."""

from dataclasses import dataclass

from trinity.config.project import Project
from trinity.config.saved_team import Roster
from trinity.core.errors import TrinityError
from trinity.runtime.context import Context
from trinity.stages.discover.stage import Handoff
from trinity.stages.team.episodes import Outcome, TeamEpisodes
from trinity.stages.team.pool import TaskCase, roster_of, team_of, training_cases
from trinity.stages.team.profile import Profile, mean_usd


@dataclass(frozen=True)
class Reward:
    """1 for a win, less the price term."""

    per_usd: float = 0

    def __call__(self, outcome: Outcome) -> float:
        """Not a number for a technical failure."""
        return float("nan") if outcome.won is None else outcome.won - self.per_usd * (outcome.usd or 0)


@dataclass(frozen=True)
class TeamTrainingData:
    """What both kinds of training start from."""

    player: TeamEpisodes
    roster: Roster
    profile: Profile
    entries: list[TaskCase]
    reward: Reward


def training_data_of(context: Context, handoff: Handoff, found: Profile) -> TeamTrainingData:
    roster, played = (
        roster_of(context.project),
        {(each.task, each.case) for each in next(iter(found.outcomes.values()))},
    )
    roster = roster.model_copy(update={"seats": tuple(map(roster.seat, found.outcomes))})
    entries = [(task, case) for task, case in training_cases(context.project, handoff) if (task.id, case.id) in played]
    return TeamTrainingData(
        TeamEpisodes(context, found.replies), roster, found, entries, _reward(context.project, found)
    )


def _reward(project: Project, found: Profile) -> Reward:
    """The price term is `price_weight` for an episode that costs what the dearest member's do."""
    weight, prices = team_of(project).price_weight, [*map(mean_usd, found.outcomes.values())]
    if weight and (None in prices or not any(prices)):
        raise TrinityError("team.price_weight: the profile has no cost for some member. Its model must count tokens.")
    return Reward(weight / max(filter(None, prices)) if weight else 0)
