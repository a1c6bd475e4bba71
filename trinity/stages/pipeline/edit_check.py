"""Noticing that an agent, a driver or a scorer has changed, by what it does.

A hash of code cannot see a prompt file, a helper or a decorator. So a run that is opened again plays its recorded
episodes once more, on the recorded replies. That calls no model.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trinity.config.plan import Plan
from trinity.config.project import Project
from trinity.core.concurrency import together
from trinity.core.data import differences
from trinity.core.errors import Outage
from trinity.core.model import Address
from trinity.core.progress import Progress
from trinity.harness.export import Export, baseline_of
from trinity.harness.module import Harness
from trinity.ledger import run as runs
from trinity.ledger.budget import Budget
from trinity.ledger.journal import Artifacts, Journal
from trinity.ledger.reader import Reader, reading
from trinity.ledger.records.episodes import Episode
from trinity.ledger.records.training import Training
from trinity.ledger.spending import SpendHistory
from trinity.ledger.verify import Inspection
from trinity.runtime.calls import Unrecorded
from trinity.runtime.host import Host
from trinity.runtime.player import EpisodeSpec, Player
from trinity.stages.pipeline.rerun import TOOL_RESULT, Recording, Rerun, is_noise
from trinity.stages.route.plans import variant_of

#: An episode that differs is played up to this often, to learn what varies without any edit.
_MOST_PLAYS = 4
#: Exploration shows whether training was for another agent, and this many episodes of a task are enough for that.
_MOST_EXPLORED = 20

#: By a call's address and a part's name: the text as it was, and as it is now.
ChangedTexts = Mapping[tuple[str, str], tuple[str, str]]


async def changed_stage(host: Host, found: Mapping[str, Inspection], names: Sequence[str]) -> tuple[str, str] | None:
    """Return the first of the stages `names` whose episodes no longer play as recorded, with what differs.

    A task that does not replay is left out: its owner has said that an episode cannot be repeated.
    """
    if host.project.missing_actor or host.project.team_for("actor") or host.project.team_for("environment"):
        return None  # What a team was asked is not on record, only what its members were.
    for name in (name for name in ("explore", *runs.TESTS) if name in names and name in found):
        with reading(found[name].folder) as ledger:
            is_test = name in runs.TESTS
            episodes = [*_recorded(host.project, ledger, found, math.inf if is_test else _MOST_EXPLORED)]
            recording = Recording(ledger, {each.episode.address for each in episodes})
            if change := await _Check(host, recording, is_test).first_change(episodes):
                return name, change
    return None


@dataclass(frozen=True)
class _Recorded:
    episode: Episode
    harness: Harness
    spec: EpisodeSpec


def _recorded(project: Project, ledger: Reader, found: Mapping[str, Inspection], most: float) -> Iterator[_Recorded]:
    """The stage's scored episodes that were played bare, as today or as trained, up to `most` of each task."""
    specs = {task.id: (task, None) for task in project.tasks} | {
        each.task_id: (variant_of(project, each), each.model_call_budget)
        for payload in ledger.payloads("plan")
        for each in Plan.model_validate({key: value for key, value in payload.items() if key != "address"}).tasks
        if each.benchmark_id in {task.id for task in project.tasks}
    }
    skills = {"", *(each["text"] for each in ledger.payloads("skill"))}
    harnesses = {each.id: each for harness in _candidates(project, found) for each in map(harness.with_skill, skills)}
    latest: dict[str, dict[str, Any]] = defaultdict(dict)
    for payload in ledger.payloads("episode"):
        if len(own := latest[payload["task"]]) < most or payload["address"] in own:
            own[payload["address"]] = payload
    for payload in (payload for own in latest.values() for payload in own.values()):
        episode, (task, call_budget) = Episode.model_validate(payload), specs.get(payload["task"], (None, None))
        is_main = episode.harness in harnesses and "/arm=" not in episode.address and "/skill=" not in episode.address
        if task and task.replayable and episode.scored and is_main:
            spec = EpisodeSpec(task, episode.pool, episode.case, call_budget=call_budget)
            yield _Recorded(episode, harnesses[episode.harness], spec)


def _candidates(project: Project, found: Mapping[str, Inspection]) -> list[Harness]:
    routings = [Export.model_validate(project.given.export).routing] if project.given.export else []
    if "train" in found and found["train"].sealed:
        routings.append(Training.model_validate_json(runs.output_of(found["train"])).routing)
    trained = [candidate.harness for routing in routings for candidate in routing.candidates]
    return [Harness(), *trained, *(baseline_of(project, task.id) for task in project.tasks)]


@dataclass
class _Check:
    host: Host
    recording: Recording
    is_test: bool
    _changes: list[str] = field(default_factory=list)

    async def first_change(self, episodes: Sequence[_Recorded]) -> str | None:
        """The user's tools run again, so it stops at the first change, which an edit most often shows at once."""
        slots = asyncio.Semaphore(min([self.host.project.limits.concurrency, *self._task_limits()]))

        async def check(recorded: _Recorded) -> None:
            async with slots:
                if not self._changes and (change := await self._change(recorded)):
                    self._changes.append(change)

        if episodes:
            self.host.progress.say(f"Checking on {len(episodes)} recorded episodes that nothing has changed")
        for batch in (episodes[:1], episodes[1:]):
            await together(map(check, batch))
        return next(iter(self._changes), None)

    def _task_limits(self) -> list[int]:
        return [task.concurrency for task in self.host.project.tasks if task.concurrency]

    async def _change(self, recorded: _Recorded) -> str | None:
        plays: list[ChangedTexts] = []
        for _ in range(_MOST_PLAYS):
            plays.append(await self._play(recorded))
            # What was the same in any play is no edit.
            lasting = [key for key in plays[0] if all(key in play for play in plays)]
            edited = [key for key in lasting if not is_noise(plays[0][key][0], [play[key][1] for play in plays])]
            if not edited:
                return None
        return differences(*plays[0][edited[0]], f"in a case of {recorded.episode.task}, the {edited[0][1]}")[0]

    async def _play(self, recorded: _Recorded) -> ChangedTexts:
        then, rerun, host = recorded.episode, Rerun(self.recording, recorded.episode.address), self.host
        budget = Budget(host.project.limits, SpendHistory(), Progress(), priced=False)
        player = Player(
            host.project, Journal((), Artifacts()), rerun.complete, budget, host.environments, host.play_here
        )
        try:
            now = await player.play(Address(then.address.rpartition("/task=")[0]), recorded.harness, recorded.spec)
            if not now.scored:
                return self._unplayable(now)
            outcomes = {"number of calls": (str(then.calls), str(now.calls))}
            outcomes |= {"score": (str(float(then.value)), str(float(now.value)))}
            outcomes |= {"hash of the requests' settings": (then.settings, now.settings or "")} if then.settings else {}
        except Unrecorded:
            outcomes = {"number of calls": (str(then.calls), "more")}
        found = rerun.differences
        # Live tools answer otherwise from day to day. That calls for a new test, but is no reason to train again.
        if not self.is_test and any(name.startswith(TOOL_RESULT) for _, name in found):
            return {key: texts for key, texts in found.items() if not key[1].startswith(TOOL_RESULT)}
        return found | {("", name): texts for name, texts in outcomes.items() if texts[0] != texts[1]}

    def _unplayable(self, episode: Episode) -> ChangedTexts:
        """An outage is no edit. But a test that cannot be checked must not be taken for the agent's as it is now."""
        if self.is_test:
            raise Outage(f"A test case of {episode.task} could not be played again: {episode.reason}.")
        return {}
