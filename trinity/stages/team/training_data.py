"""What the training of either leader starts from, and its reward."""

from dataclasses import dataclass

from trinity.config.project import Project
from trinity.config.team import Roster
from trinity.core.errors import TrinityError
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.results import Outcome, Profile, mean_usd
from trinity.runtime.context import Context
from trinity.stages.team.episodes import TeamEpisodes
from trinity.stages.team.pool import TaskCase, roster_of, team_of, training_cases


@dataclass(frozen=True)
class Reward:
    """1 for a win, less the price term."""

    per_usd: float = 0

    def __call__(self, outcome: Outcome) -> float:
        """Return the outcome's reward, or NaN for a technical failure."""
        return float("nan") if outcome.won is None else outcome.won - self.per_usd * (outcome.usd or 0)


@dataclass(frozen=True)
class TeamTrainingData:
    """What both kinds of training start from."""

    player: TeamEpisodes
    roster: Roster
    profile: Profile
    cases: list[TaskCase]
    reward: Reward


def training_data_of(context: Context, handoff: Handoff, profile: Profile) -> TeamTrainingData:
    roster = roster_of(context.project)
    played = {(each.task, each.case) for each in next(iter(profile.outcomes.values()))}
    roster = roster.model_copy(update={"seats": tuple(map(roster.seat, profile.outcomes))})
    cases = [(task, case) for task, case in training_cases(context.project, handoff) if (task.id, case.id) in played]
    return TeamTrainingData(
        TeamEpisodes(context, profile.replies), roster, profile, cases, _reward(context.project, profile)
    )


def _reward(project: Project, profile: Profile) -> Reward:
    """Return a reward whose price term is `price_weight` at the mean cost of the most expensive member."""
    weight, prices = team_of(project).price_weight, [*map(mean_usd, profile.outcomes.values())]
    if weight and (None in prices or not any(prices)):
        raise TrinityError("team.price_weight: the profile has no cost for some member. Its model must count tokens.")
    return Reward(weight / max(filter(None, prices)) if weight else 0)
