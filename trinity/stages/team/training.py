"""What training a coordinator and training a Conductor share: the cases, the reward and the sealed test."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import compress
from statistics import fmean
from typing import NamedTuple

from trinity.config.team import Roster, SavedTeam
from trinity.core.concurrency import together
from trinity.core.errors import BadInput, TrinityError
from trinity.core.notices import Command, Notice
from trinity.harness.teams.crew import Leader, alone, at_random, majority
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.results import (
    Profile,
    SealedTestUse,
    TeamOutcome,
    TeamResults,
    mean_usd,
    setup_of,
    solo_arm,
)
from trinity.models.providers import Adapter
from trinity.runtime.context import Context
from trinity.runtime.watchdog import Halted
from trinity.stages.discover.register import register_after
from trinity.stages.route.sealed_test import record_test_use
from trinity.stages.team.episodes import TaskCase, TeamEpisodes
from trinity.stages.team.profile import roster_of, team_of, training_cases


@dataclass(frozen=True)
class Reward:
    """An episode is worth 1 if it is won, less `per_usd` for each dollar that it cost."""

    per_usd: float = 0

    def __call__(self, outcome: TeamOutcome) -> float:
        """Return the outcome's reward, or NaN for a technical failure."""
        return float("nan") if outcome.won is None else outcome.won - self.per_usd * (outcome.usd or 0)


class Lineup(NamedTuple):
    """One arm of a team's sealed test."""

    roster: Roster
    leader: Leader
    #: The trained weights of a model, by its name in the roster.
    adapters: Mapping[str, Adapter] | None = None


class TeamTraining:
    """One stage that trains a leader. It trains on the cases that every member finished in the profile."""

    def __init__(self, context: Context, handoff: Handoff, profile: Profile) -> None:
        self.context, self.profile, self._handoff = context, profile, handoff
        self.episodes = TeamEpisodes(context, profile.replies)
        unranked = roster_of(context.project)
        #: The members, from the strongest in the profile to the weakest.
        self.roster = unranked.model_copy(update={"seats": tuple(map(unranked.seat, profile.outcomes))})
        profiled = {(each.task, each.case) for each in profile.outcomes[self.roster.names[0]]}
        cases = training_cases(context.project, handoff)
        self.cases = [(task, case) for task, case in cases if (task.id, case.id) in profiled]
        self.reward = _reward(team_of(context.project).price_weight, profile)

    async def take_test(self, team: SavedTeam, weights: bytes | None, trained: Mapping[str, Lineup]) -> TeamResults:
        """Record the team, and then test the `trained` arms beside each member alone and two untrained leaders.

        The first of `trained` is the team itself. A case with a technical failure in any arm is left out of all arms.
        """
        context, names = self.context, self.roster.names
        context.watchdog.require_answers()
        if not (cases := await self._test_cases()):
            raise BadInput(
                "The members' harnesses were trained on every test case. Give the tasks more, or change `seed`."
            )
        await context.journal.record("frozen", context.address, {"team": team.label})
        ids = tuple(sorted({case.id for _, case in cases}))
        looks = await record_test_use(
            context, SealedTestUse(training=team.label, setup=setup_of(context.project), cases=ids)
        )
        leaders = {
            **trained,
            "random choice": Lineup(self.roster, partial(at_random, context.project.seed)),
            "majority vote": Lineup(self.roster, majority),
        }
        arms = {solo_arm(name): Lineup(self.roster, partial(alone, name)) for name in names} | leaders
        context.progress.begin("test", len(arms))
        played = {name: await self._play_arm(f"test {name}", lineup, cases) for name, lineup in arms.items()}

        scored = [all(each.won is not None for each in row) for row in zip(*played.values(), strict=True)]
        kept = {name: tuple(compress(outcomes, scored)) for name, outcomes in played.items()}
        if missing := sorted({task.id for task, _ in cases} - {task.id for task, _ in compress(cases, scored)}):
            raise Halted(
                Notice(f"No test case of {missing[0]} could be played by every arm. See ", Command("metrics"), ".")
            )
        calls = {name: fmean(each.calls for each in outcomes) for name, outcomes in kept.items()}
        calls_per_answer = calls[next(iter(trained))] / max(min(calls[solo_arm(name)] for name in names), 1)
        return TeamResults(
            team=team.model_copy(update={"calls": round(max(calls_per_answer, 1), 2)}),
            weights=weights,
            members={name: kept[solo_arm(name)] for name in names},
            leaders={name: kept[name] for name in leaders},
            left_out=scored.count(False),
            left_out_of=tuple(task.id for (task, _), is_scored in zip(cases, scored, strict=True) if not is_scored),
            looks=looks,
        )

    async def _play_arm(self, label: str, arm: Lineup, cases: list[TaskCase]) -> list[TeamOutcome]:
        episodes = (self.episodes.play(label, arm.roster, arm.leader, case, "test", arm.adapters) for case in cases)
        played = await self.context.tracker.task(label, partial(together, episodes))
        self.context.progress.advance()
        return [each.outcome for each in played]

    async def _test_cases(self) -> list[TaskCase]:
        """Return the test cases, without those that a member's harness was trained on."""
        context = self.context
        register, cases = await register_after(self._handoff, context), []
        for task in context.project.tasks:
            pools, environment = self._handoff.pools[task.id], context.environments.of(task)
            for case in pools.test[: context.project.evaluation.instances]:
                if not pools.disjoint or register.pools[await register.identify(environment, case)] == "test":
                    cases.append((task, case))
        return cases


def _reward(price_weight: float, profile: Profile) -> Reward:
    """Return a reward under which an average episode of the most expensive member loses `price_weight`."""
    costs = [*map(mean_usd, profile.outcomes.values())]
    if price_weight and (None in costs or not any(costs)):
        raise TrinityError("team.price_weight: the profile has no cost for some member. Its model must count tokens.")
    return Reward(price_weight / max(filter(None, costs)) if price_weight else 0)
