"""Playing several harnesses on the same cases, and keeping what each scored, cost and replied."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trinity.config.task import Task
from trinity.core.concurrency import together
from trinity.harness.cascade import ReplySummary
from trinity.harness.export import baseline_of
from trinity.harness.members import OWN
from trinity.harness.module import Harness
from trinity.harness.policies import Policy, SingleMember
from trinity.harness.teams.crew import Teamwork, opening_of
from trinity.ledger.records.episodes import Exploration, Measurement
from trinity.runtime.calls import Unrecorded
from trinity.runtime.context import Context
from trinity.runtime.evaluate import episode_bill
from trinity.runtime.player import EpisodeSpec

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class PoolProfile:
    """Each mapping goes by the name of a harness, and has an entry for each of `cases`, in their order."""

    #: Those that every harness finished.
    cases: Sequence[EpisodeSpec]
    #: What a leader reads of each case's first observation.
    openings: Sequence[str]
    scores: Mapping[str, Floats]
    #: What the episode would cost if it shared no reply. NaN if that is unknown.
    usd: Mapping[str, Floats]
    #: For a harness that sends its calls to a single member: the reply to each of those calls.
    replies: Mapping[str, Sequence[Sequence[ReplySummary]]]
    calls: Mapping[str, Sequence[int]] = field(default_factory=dict)
    #: For a coordinator or a conductor: who did what for each reply.
    teamwork: Mapping[str, Sequence[Sequence[Teamwork]]] = field(default_factory=dict)

    def measurement(self, name: str) -> Measurement:
        usd, score = float(self.usd[name].mean()), float(self.scores[name].mean())
        return Measurement(name=name, cases=len(self.cases), score=score, usd=None if np.isnan(usd) else usd)


class _PlayedCase(NamedTuple):
    """The little that is kept of an episode, since there are thousands."""

    address: str
    score: float
    opening: str
    replies: list[ReplySummary]
    calls: int
    teamwork: list[Teamwork]


async def profile(
    context: Context, title: str | None, harnesses: Mapping[str, Harness], cases: Sequence[EpisodeSpec]
) -> PoolProfile:
    """Play every case with every harness. Under `--finish`, keep the cases whose replies are all on record.

    Without a `title` it is a small part of other work, and shows no progress.
    """

    async def play(harness: Harness, case: EpisodeSpec) -> _PlayedCase | None:
        try:
            episode = await context.player.play(context.address, harness, case)
        except Unrecorded:
            return None
        if title:
            context.progress.advance()
        opening = opening_of(seen.text, seen.data) if episode.steps and (seen := episode.steps[0].observation) else ""
        replies = [step.decision.summary for step in episode.steps if step.decision.summary]
        teamwork = [Teamwork.model_validate(each) for step in episode.steps for each in step.decision.teamwork]
        played = _PlayedCase(episode.address, episode.value, opening, replies, episode.calls, teamwork)
        return played if episode.scored else None

    async def play_case(case: EpisodeSpec) -> dict[str, _PlayedCase]:
        row = await together(play(harness, case) for harness in harnesses.values())
        return {name: played for name, played in zip(harnesses, row, strict=True) if played}

    if title:
        context.progress.begin(title, len(cases) * len(harnesses))
    work = partial(together, map(play_case, cases))
    played = await (context.tracker.task(title, work) if title else work())
    rows = [row for row in played if len(row) == len(harnesses)]
    bill = partial(episode_bill, context.journal)
    return PoolProfile(
        cases=[case for case, row in zip(cases, played, strict=True) if len(row) == len(harnesses)],
        openings=[next(iter(row.values())).opening for row in rows],
        scores={name: np.array([row[name].score for row in rows], float) for name in harnesses},
        usd={name: np.array([bill(row[name].address) for row in rows], float) for name in harnesses},
        replies={name: [row[name].replies for row in rows] for name in harnesses},
        calls={name: [row[name].calls for row in rows] for name in harnesses},
        teamwork={name: [row[name].teamwork for row in rows] for name in harnesses},
    )


def todays_harness(context: Context, exploration: Exploration, task: Task) -> Harness:
    today = baseline_of(context.project, task.id).without_skill()
    return today if today.sites else today.model_copy(update={"sites": exploration.sites.get(task.id, ())})


def with_policy(harness: Harness, policy: Policy) -> Harness:
    """Give every trained site this policy."""
    for number in [site.number for site in harness.sites if site.trained] or [1]:
        harness = harness.with_policy(policy, number)
    return harness


def members_alone(context: Context, today: Harness) -> dict[str, Harness]:
    """Today's harness with each member of the pool in turn, the agent's own model first."""
    return {name: with_policy(today, SingleMember(member=name)) for name in (OWN, *context.project.pool)}
