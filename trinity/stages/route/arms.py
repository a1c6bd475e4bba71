"""The test's further arms, such as oracles and ablations. All play the same cases as bare and routed."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

from trinity.adapters.playable import Case
from trinity.core.concurrency import together
from trinity.core.data import seed_for
from trinity.harness.module import Harness
from trinity.ledger.journal import Journal
from trinity.ledger.records.episodes import Episode
from trinity.ledger.records.results import BARE_ARM, HELD_OUT, HINDSIGHT, ROUTED, WITHOUT, ArmResult, mean_if_known
from trinity.runtime.context import Context
from trinity.runtime.dry_run import DryRun
from trinity.runtime.evaluate import case_scores, episode_bill, total
from trinity.runtime.player import EpisodeSpec
from trinity.stages.route.plans import FrozenTask


@dataclass
class FurtherArms:
    """The arms of one task. An arm that is the same agent as a main arm takes that arm's episodes."""

    context: Context
    task: FrozenTask
    #: The base arm's and the routed arm's, in the order of the plan's `test_specs`.
    bare: list[Episode]
    routed: list[Episode]

    #: By harness hash: True if it would have said nothing in any bare episode, so those episodes are reused.
    _silent: dict[str, bool] = field(default_factory=dict)

    async def play(self) -> list[ArmResult]:
        """Play the arms that the project asks for. Return their results, after those of the two main arms."""
        chosen = self.task.chosen.harness
        wanted, arms = self.context.project.evaluation.arms, {BARE_ARM: self.bare, ROUTED: self.routed}
        if "oracle" in wanted:
            played = [await self._play_all(harness) for harness in self.task.candidates]
            arms |= {HINDSIGHT: max(played, key=total), HELD_OUT: held_out(played, self.task.plan.task.trials)}
        if "random" in wanted:
            arms["random routing"] = await self._play_each([self._random_candidate(each.case) for each in self.bare])
        if "skills-only" in wanted:
            arms["skills only"] = await self._play_all(Harness(sites=chosen.sites).with_skill(self.task.skill))
        if "modules-only" in wanted:
            arms["modules only"] = await self._play_all(chosen)
        for module in chosen.modules if "ablations" in wanted else ():
            arms[WITHOUT + module.name] = await self._play_all(chosen.without(module).with_skill(self.task.skill))
        if "equal-tokens" in wanted and (equal := await self._equal_tokens()):
            arms["bare at equal tokens"] = equal
        return [_result(name, episodes, self.context.journal) for name, episodes in arms.items()]

    def _random_candidate(self, case: Case) -> Harness:
        seed = seed_for(self.context.project.seed, self.task.plan.task.id, case.id)
        return random.Random(seed).choice(self.task.candidates)

    async def _play_all(self, harness: Harness) -> list[Episode]:
        return await self._play_each([harness] * len(self.bare))

    async def _play_each(self, harnesses: list[Harness]) -> list[Episode]:
        """Play each case with its harness."""
        dry_run = DryRun(self.context.sandbox, self.context.journal.artifacts)
        for harness in harnesses:
            if harness.id not in self._silent:
                may_be_base = self.task.baseline.is_bare and harness.id != self.routed[0].harness
                self._silent[harness.id] = may_be_base and await dry_run.is_silent(harness, self.bare)
        return await together(map(self._play_one, self.task.plan.test_specs(), self.bare, self.routed, harnesses))

    async def _play_one(self, spec: EpisodeSpec, bare: Episode, routed: Episode, harness: Harness) -> Episode:
        """Play one case, or reuse the bare or routed episode if this is the same agent."""
        if self._silent[harness.id] or harness.id == bare.harness:
            return bare
        if harness.id == routed.harness:
            return routed
        return await self.context.player.play(self.context.address, harness, spec, retry_failed=True)

    async def _equal_tokens(self) -> list[Episode] | None:
        """Play the bare agent with rechecks of its answers, up to the tokens that the routed one used on each case."""
        address = self.context.address.at(arm="equal-tokens")
        if any(each.scored and each.tokens is None for each in self.bare + self.routed):
            await self.context.warn(address, "The actor's tokens are unknown, so there is no arm at equal tokens.")
            return None

        async def play(spec: EpisodeSpec, bare: Episode, routed: Episode) -> Episode:
            if not bare.scored or (bare.tokens or 0) >= (routed.tokens or 0):
                return bare
            spec = replace(spec, call_budget=None, step_tokens=(routed.tokens or 0) / max(len(bare.steps), 1))
            return await self.context.player.play(address, self.task.baseline, spec, retry_failed=True)

        return await together(map(play, self.task.plan.test_specs(), self.bare, self.routed))


def held_out(played: Sequence[list[Episode]], trials: int = 1) -> list[Episode]:
    """Return, for each half of the cases, the episodes of the candidate that did best on the other half."""
    halves = [place // trials % 2 for place in range(len(played[0]))]
    others = ([each != half for each in halves] for half in (0, 1))
    best = [max(played, key=lambda episodes: total(compress(episodes, other))) for other in others]
    return [best[half][place] for place, half in enumerate(halves)]


def _result(name: str, episodes: Sequence[Episode], journal: Journal) -> ArmResult:
    scored = [episode for episode in episodes if episode.scored]
    costs = [episode_bill(journal, each.address) for each in scored]
    tokens = mean_if_known([each.tokens for each in scored])
    return ArmResult(name=name, won=case_scores(episodes), tokens=tokens, usd=mean_if_known(costs))
