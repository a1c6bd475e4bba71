"""The register of cases that are already assigned or seen. Every split is screened against it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path

from trinity.adapters.environment import Environment, RepeatedCases
from trinity.adapters.playable import Case
from trinity.adapters.repeats import tokens_of
from trinity.config.project import Project
from trinity.config.task import Task
from trinity.core.data import JsonObject, canonical, digest, leaves, sha256
from trinity.core.errors import blaming_task
from trinity.core.text import column_name, matching_key
from trinity.harness.export import Export, LoggedCase
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.episodes import Pool
from trinity.runtime.context import Context
from trinity.stages.traffic.reading import Traffic
from trinity.stages.traffic.transcripts import Transcript, read_transcripts

#: How many instances are sampled to find what a task's cases have in common.
_SAMPLE = 30
#: If the sample has fewer distinct initial states, the state is not used to identify the task's cases. It probably
#: hides what tells them apart, and would make them all one case.
_LEAST_STATES = 5
#: A shorter text could occur inside another by chance.
_LEAST_MATCH_CHARS = 15

#: A first observation: its text, and the hashes of its images.
Opening = tuple[str, tuple[str, ...]]


class Register:
    """Knows the pool of each case that was put in one or played, and the logs that authors could read.

    Every method that takes an environment raises TechnicalFailure when its driver does.
    """

    def __init__(self, project: Project) -> None:
        """Start with every case and log that the project's exports have seen."""
        #: The pool of each case, by its key. A case shares its key with its repeats.
        self.pools: dict[str, Pool] = {}
        self.logged: list[LoggedCase] = []
        #: An export of format 1 does not say which logs it has read.
        self.knows_all_logs = True
        self._tasks = {task.id for task in project.tasks}
        self._by_state: dict[str, bool] = {}
        self._greetings: dict[str, set[Opening]] = {}
        self._repeats: dict[str, RepeatedCases] = {}
        #: The key of each name that a case was found to have: its id, its state, or the hash of one of its wordings.
        self._keys: dict[str, str] = {}
        compared = (version.project.given.export for version in project.given.versions)
        for given in filter(None, [project.given.export, *project.given.member_exports.values(), *compared]):
            export = Export.model_validate(given)
            self.enter(dict.fromkeys(export.tested_on, "test"))
            self.enter(export.trained_on)
            self.logged += export.logged or ()
            self.knows_all_logs &= export.logged is not None

    def enter(self, pools: Mapping[str, Pool]) -> None:
        """Record the pool of each case. A case that training could see never becomes a test case."""
        self.pools |= {key: pool for key, pool in pools.items() if pool != "test" or key not in self.pools}

    def seen(self) -> dict[str, Pool]:
        """Return every name of every case and group that training could see, with its pool."""
        named = {name: self.pools[key] for name, key in self._keys.items() if key in self.pools}
        return {name: pool for name, pool in (self.pools | named).items() if pool != "test"}

    async def identify(self, environment: Environment, case: Case) -> str:
        """Return the key that the case shares with its repeats, and register what is known of it under that key."""
        names = [case.id, *await self._wordings(environment, case)]
        # A task that does not replay derives a case's id from its instance, so only the state shows a repeat.
        if not environment.task.replayable and await self._states_differ(environment):
            names.insert(0, await environment.state_hash(environment.task.options, case.instance))
        key = next((self._keys[name] for name in names if name in self._keys), names[0])
        for name in names:
            self._keys.setdefault(name, key)
            self.enter({key: self.pools[name]} if name in self.pools else {})
        if self.pools.get(key, "test") == "test" and await self.logs_of(environment, case, self.logged):
            self.pools[key] = "practice"
        return key

    async def repeats(self, environment: Environment) -> RepeatedCases:
        task = environment.task
        if (name := canonical([_world_of(environment), task.split_keys, task.group])) not in self._repeats:
            self._repeats[name] = await environment.repeats()
        return self._repeats[name]

    async def logs_of(self, environment: Environment, case: Case, logs: Iterable[LoggedCase]) -> set[int]:
        """Return the indexes in `logs` of the logs that belong to this case."""
        if not (logs := [*logs]):
            return set()
        distinctive = await _openings(environment, case.instance) - await self.greetings(environment)

        def is_its_log(log: LoggedCase) -> bool:
            # Row 3 of another task is another case. But an export's task may go by a new name here.
            own = log.task == environment.task.benchmark or log.task not in self._tasks
            return (own and log.names(case.instance)) or any(opens_with(log, each) for each in distinctive)

        return {place for place, log in enumerate(logs) if is_its_log(log)}

    async def greetings(self, environment: Environment) -> set[Opening]:
        """Return the openings that most of a task's cases share, if any. They cannot identify the case of a log."""
        if (name := _world_of(environment)) not in self._greetings:
            sample = await _sample(environment)
            counts = Counter([each for instance in sample for each in await _openings(environment, instance)])
            self._greetings[name] = {each for each, count in counts.items() if count > max(len(sample) // 2, 1)}
        return self._greetings[name]

    async def _wordings(self, environment: Environment, case: Case) -> list[str]:
        names = (await self.repeats(environment)).names_of(case.instance)
        # Data files hold their cases whole. Another driver's instance means something only in its own world.
        is_data = environment.task.driver in ("agent", "dataset", "traffic")
        return names if is_data else [digest([_world_of(environment), name])[:16] for name in names]

    async def _states_differ(self, environment: Environment) -> bool:
        if (name := _world_of(environment)) not in self._by_state:
            states: set[str] = set()
            for instance in await _sample(environment):
                if len(states) < _LEAST_STATES:
                    states.add(await environment.state_hash(environment.task.options, instance))
            self._by_state[name] = len(states) >= _LEAST_STATES
        return self._by_state[name]


def group_of(task: Task, case: Case) -> str | None:
    """Return the key of the case's group, or None if the task has no groups or the case leaves the field blank."""
    if task.group is None:
        return None
    value = case.instance.get(matching_key(case.instance, task.group) or task.group)
    return None if value in (None, "") else digest(["group", column_name(task.group), str(value)])[:16]


def opens_with(log: LoggedCase, opening: Opening) -> bool:
    """Whether a log starts with this opening. Either may have extra text, such as instructions or a template."""
    text, images = opening
    if images:
        return bool({*images} & {*log.images})
    mine, theirs = _words(log.text), _words(text)
    return mine == theirs or (min(len(mine), len(theirs)) > _LEAST_MATCH_CHARS and (mine in theirs or theirs in mine))


@lru_cache(maxsize=100_000)
def _words(text: str) -> str:
    return f" {' '.join(tokens_of(text))} "


def _world_of(environment: Environment) -> str:
    """Return a key that is equal for tasks with the same driver and options."""
    return canonical([environment.task.driver, environment.task.options])


async def _sample(environment: Environment) -> list[JsonObject]:
    return await environment.manifest(environment.task.options, _SAMPLE, 0)


async def _openings(environment: Environment, instance: JsonObject) -> set[Opening]:
    """Return the ways in which a log of this case may begin. An own agent may begin with any text of the case."""
    if environment.task.has_own_agent:
        asked = {key: value for key, value in instance.items() if column_name(key) != "answer"}
        return {(each, ()) for each in leaves(asked) if isinstance(each, str) and each.strip()}
    async with environment.session(environment.task.options, instance) as session:
        return {(session.observation.text, tuple(map(sha256, session.observation.images)))}


async def register_after(handoff: Handoff, context: Context) -> Register:
    """Rebuild the register of seen cases as it was after the split. Raises BadInput."""
    register = open_register(context.project, context.environments.folder)
    register.enter(handoff.owners())
    register.logged += [case for logs in handoff.logs.values() for case in logs.cases()]
    for task in context.project.tasks:
        with blaming_task(task.id):
            for case in handoff.pools[task.id].practice + handoff.pools[task.id].gate:
                await register.identify(context.environments.of(task), case)
                register.enter({group: register.pools[case.id]} if (group := group_of(task, case)) else {})
    return register


def logged_case(task: Task, transcript: Transcript) -> LoggedCase:
    first = transcript.steps[0].observation
    images = tuple(map(sha256, first.images))
    return LoggedCase(task=task.id, text=first.text, images=images, instance=transcript.instance)


def open_register(project: Project, folder: Path) -> Register:
    """Return the register of seen cases as it is before the run splits any task. Raises BadInput."""
    register = Register(project)
    # An export that does not say which logs it has read may have read all of the project's.
    if not register.knows_all_logs:
        for task in project.tasks:
            transcripts = read_transcripts(Traffic(folder / task.logs, task.log_fields)) if task.logs else ()
            register.logged += [logged_case(task, each) for each in transcripts]
    return register
