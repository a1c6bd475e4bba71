"""`trinity.optimize` and `trinity.compare`: the pipeline around an agent that is given as a function."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any, Literal

from trinity.adapters.builtin.agent import AgentFunction, OwnAgent, Scorer
from trinity.adapters.builtin.cases import AnySpelling, cases_in, read_cases
from trinity.adapters.repeats import wording_hashes
from trinity.config.loading import project_from
from trinity.config.model import ModelConfig
from trinity.config.project import Project
from trinity.config.tables import DEFAULT_MARGIN, Goal
from trinity.config.task import Task
from trinity.core.concurrency import Background
from trinity.core.data import JsonObject, digest, readable
from trinity.core.errors import BadInput, Interrupted, TrinityError
from trinity.core.notices import PythonWording
from trinity.core.progress import ProgressDisplay
from trinity.core.statistics import Verdict
from trinity.core.text import printable
from trinity.harness.clients import ModelChoice, ModelChoices, config_of, tables_of
from trinity.harness.export import FILE_NAME
from trinity.harness.module import Harness, listing
from trinity.ledger.chain import read_head
from trinity.ledger.records.discovery import Judge
from trinity.ledger.run import WHOLE_RUN
from trinity.models.command import FunctionModel
from trinity.reports import words
from trinity.reports.diagnosis import diagnose
from trinity.reports.metrics import measure, metrics_of
from trinity.reports.usage import episode_costs
from trinity.reports.verified import verified_runs
from trinity.reports.versions import VersionScore
from trinity.runtime.host import Host, open_host
from trinity.stages.pipeline.exports import RunExport, run_export
from trinity.stages.pipeline.run import open_run, run_pending
from trinity.stages.pipeline.versions import comparison_of, cost_goal, version_of

_TASK_ID = "agent"
#: The tables of a project file that `settings` may not hold, since arguments set them or they need a project's folder.
_RESERVED_TABLES = ("seed", "models", "roles", "tasks", "given", "discover", "dask", "team")
_FUNCTION_MODEL: JsonObject = {"provider": "function", "model": "function"}
_TEST_SHARE, _MAX_TEST_CASES = 0.4, 400
#: The embedded model is too small to follow a longer prompt.
_EMBEDDED_AUTHORING = {"max_tokens": 200, "evidence_chars": 400, "text_chars": 80}


@dataclass(frozen=True, repr=False)
class Optimized:
    """What `optimize` found. Scores run from 0 to 1, and are those of the sealed test."""

    base: float
    trained: float
    gain: float
    #: The 95% confidence interval of the gain.
    interval: tuple[float, float]
    #: "better", "worse" or "unclear". Or "cheaper": the cost is lower, and a loss beyond the margin is ruled out.
    verdict: Verdict
    #: The dollars of an episode, against the baseline's. None if a price is unknown.
    cost_ratio: float | None
    harness: Harness
    #: If a model graded the test, the verdict is a judged one, and this has its `rubric` and its `agreement`.
    judge: Judge | None
    _out: Path
    #: The head hash of its test's ledger.
    _head: str
    _export: RunExport = field(compare=False)
    _summary: str = field(compare=False)

    @property
    def run(self) -> Path:
        """The folder that holds this run. A later call with the same `out` may have moved it into an `earlier-N`."""
        folders = [self._out, *sorted(self._out.glob("earlier-*"))]
        heads = ((folder, read_head(folder / "route")) for folder in folders)
        return next((folder for folder, head in heads if head and head.hash == self._head), self._out)

    def export(self, folder: str | os.PathLike[str], *, force: bool = False) -> Path:
        """Write the harness into a new folder, for `trinity.load` and `trinity proxy`, unless it is already there.

        A harness that tested worse is refused without `force`.
        """
        file = Path(folder, FILE_NAME)
        if not (file.is_file() and file.read_bytes() == readable(self._export.export)):
            self._export.write(Path(folder), force=force)
        return Path(folder)

    def __repr__(self) -> str:
        return self._summary


def optimize(
    agent: AgentFunction | None,
    cases: Iterable[Mapping[str, Any]] | str | os.PathLike[str],
    *,
    score: Scorer | None = None,
    model: ModelChoice = None,
    author: ModelChoice = None,
    environment: ModelChoice = None,
    models: ModelChoices = (),
    out: str | os.PathLike[str] = "run",
    seed: int = 0,
    max_usd: float | Literal["unlimited"] | None = None,
    max_calls: int | None = None,
    max_episodes: int | None = None,
    propose: Callable[..., Any] | None = None,
    sites: Sequence[str] | None = None,
    group: str | None = None,
    examples: bool = False,
    goal: Goal = "score",
    margin: float = DEFAULT_MARGIN,
    start_from: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
) -> Optimized:
    """Search for a harness that makes `agent(case, llm)` score better, and test it on sealed cases.

    `llm` has `base_url`, `api_key` and `model`. `score(case, output)` gives a bool or a number from 0 to 1, alone or
    with feedback. Cases that share a value of the field `group` stay in one pool. Cases may be stored in the export,
    and shown in other requests, only if `examples` is true. `settings` holds further tables of a project file, and
    under "task" the settings of its one task.

    An agent may make several kinds of call. `sites` holds texts, each found in the prompt of one kind to train. By
    default only the kind that is plainly the agent's is trained.

    `llm.environment` has the same three, for a simulated user or a judge. The model `environment` answers it, or else
    `model`. `models` holds further models that the agent names, where `model`'s service or the list prices lack them.

    A harness may call any of `models`. With `goal="cost"`, it looks for the cheapest way to do so that loses no more
    than `margin` of the score, and asks no author.

    With `agent=None`, `cases` is a recording, or a file or folder of traces. Each recorded request is replayed, and is
    scored by the feedback on it unless `score` is given. `start_from` is the export that is deployed today.

    The same call again resumes the run in `out`. Raises TrinityError.
    """
    _require_callable("agent", agent, "case", "llm")
    _require_callable("score", score, "case", "output")
    _require_callable("propose", propose, "harness", "episodes")
    path, listed, driver = os.fspath(cases) if isinstance(cases, str | os.PathLike) else None, None, None
    if agent is not None:
        listed = _cases_of(cases)
        driver = OwnAgent(agent, listed, score, [_fingerprint(agent), _fingerprint(score)])
    elif not path:
        raise BadInput("Give an agent, or as cases the path of a recording, or of a file or folder of traces.")
    optional = {"author": author, "environment": environment}
    roles = {"actor": model} | {role: each for role, each in optional.items() if each is not None}
    tables: dict[str, dict[str, Any]] = {
        "task": {"sites": sites, "group": group, "examples": examples or None},
        "limits": {"max_usd": max_usd, "max_calls": max_calls},
        "training": {
            "goal": None if goal == "score" else goal,
            "margin": None if margin == DEFAULT_MARGIN else margin,
            "max_episodes": max_episodes,
            "start_from": start_from and os.fspath(start_from),
            "proposer": propose and f"function {digest(_fingerprint(propose))[:12]}",
        },
    }
    project, run = _project_for(listed, roles, tables_of(models), seed, tables, settings or {}), Path(out).resolve()

    def equip(host: Host) -> None:
        _adopt(host, driver, roles)
        host.propose, host.traffic, host.score = propose, path, score

    _run_stages(project, WHOLE_RUN, run, equip, filter(None, [driver]))
    return _result_of(run)


class Compared(dict[str, VersionScore]):
    """What `compare` found, by version: `score`, `gain`, `interval`, `verdict`, `cost_ratio`, `usd` and `seconds`."""

    def __init__(self, run: Path) -> None:
        metrics = measure([run])
        metrics.runs[0].require_some_score()
        first, *others = metrics.runs[0].versions
        super().__init__({each.name: each for each in [first, *others]})
        lines = [
            *(words.version_claim(each, first) for each in others),
            f"Cost: {words.cost(metrics.model_usage)}. For the report: trinity metrics {run} --html report.html",
            *(f"Warning: {PythonWording().of(warning)}" for warning in metrics.notices),
        ]
        self.run, self._summary = run, printable("\n".join(lines))

    def __repr__(self) -> str:
        return self._summary


def compare(
    versions: Mapping[str, Mapping[str, Any]],
    cases: Iterable[Mapping[str, Any]] | str | os.PathLike[str],
    *,
    score: Scorer | None = None,
    environment: ModelChoice = None,
    out: str | os.PathLike[str] = "compare",
    max_usd: float | Literal["unlimited"] | None = None,
    max_calls: int | None = None,
    group: str | None = None,
    margin: float | None = None,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
) -> Compared:
    """Test each version against the first, on all the cases. The arguments are those of `optimize`.

    A version is a dict of `agent`, `model`, `models` and `export`. Where it leaves out one of the first three, it has
    the first version's. `llm.environment` is the same model for all: `environment`, or else the first one's `model`.
    With a `margin`, a version that costs less is "cheaper" if a loss of score beyond that is ruled out.

    The same call again resumes. After an edit, it pays only for requests that are new. Raises TrinityError.
    """
    _require_callable("score", score, "case", "output")
    specs, listed = _versions_in(versions), _cases_of(cases)
    first = next(iter(specs.values()))
    tables: dict[str, dict[str, Any]] = {
        "task": {"group": group},
        "training": cost_goal(margin),
        "limits": {"max_usd": max_usd, "max_calls": max_calls},
    }
    judge = first["model"] if environment is None else environment
    # Replies are shared by the model's name. So a function is named after the first version that has it.
    owners = {id(spec["model"]): name for name, spec in reversed(specs.items())}
    made, parts = [], {}
    for name, spec in specs.items():
        _require_callable(f"The agent of {name}", spec["agent"], "case", "llm")
        driver = OwnAgent(spec["agent"], listed, score, [_fingerprint(spec["agent"]), _fingerprint(score)])
        roles = {"actor": spec["model"], "environment": judge}
        project = _project_for(listed, roles, tables_of(spec["models"]), 0, tables, settings or {})
        for role, each in roles.items():
            if callable(each):
                label = f"function {digest([owners.get(id(each)), _fingerprint(each)])[:8]}"
                project.models[role] = ModelConfig(provider="function", model=label)
        made.append(version_of(name, project, Path.cwd(), Path(spec["export"]) if spec["export"] else None))
        parts[name] = driver, roles

    def equip(host: Host) -> None:
        for name, own in host.versions.items():
            _adopt(own, *parts[name])

    drivers, run = [driver for driver, _ in parts.values()], Path(out).resolve()
    _run_stages(comparison_of(made), ("discover", "compare"), run, equip, drivers)
    return Compared(run)


def _versions_in(given: object) -> dict[str, dict[str, Any]]:
    """Check the argument `versions`, and fill in what each leaves out."""
    if not (isinstance(given, Mapping) and given and all(isinstance(each, Mapping) for each in given.values())):
        raise BadInput('versions must be a dict of dicts, such as {"today": {"agent": old}, "edit": {"agent": new}}.')
    usual = {"agent": None, "model": None, "models": (), **next(iter(given.values())), "export": None}
    for name, version in given.items():
        if unknown := version.keys() - {"agent", "model", "models", "export"}:
            raise BadInput(f"The version {name} has {unknown.pop()!r}. It may have agent, model, models and export.")
        if version.get("agent", usual["agent"]) is None:
            raise BadInput(f"The version {name} needs an agent.")
        if not isinstance(version.get("export"), str | os.PathLike | None):
            raise BadInput(f"The export of {name} must be a folder, such as result.export('export') returns.")
    return {name: usual | {**version} for name, version in given.items()}


def _cases_of(cases: Iterable[Mapping[str, Any]] | str | os.PathLike[str]) -> list[JsonObject]:
    return read_cases(Path(cases)) if isinstance(cases, str | os.PathLike) else cases_in(cases)


def _adopt(host: Host, driver: OwnAgent | None, roles: Mapping[str, ModelChoice]) -> None:
    """Give the host the agent, and those of the models that are functions."""
    if driver:
        host.environments.adopt(host.project.tasks[0], driver)
    host.providers.opened |= {name: FunctionModel(each) for name, each in roles.items() if callable(each)}


def _run_stages(
    project: Project, stages: Sequence[str], run: Path, equip: Callable[[Host], None], drivers: Iterable[OwnAgent]
) -> None:
    """`equip` gives the host what lives in this process."""

    async def work(started: Future[Host]) -> None:
        with ProgressDisplay(PythonWording()) as progress:
            async with open_host(project, Path.cwd(), progress) as host:
                equip(host)
                started.set_result(host)
                async with open_run(host, stages, run) as pending:
                    await run_pending(host, pending)

    try:
        _run_in_background(work)
    except TrinityError as error:
        error.args = (PythonWording().of(error.notice),)
        raise
    finally:
        for driver in drivers:
            driver.shut_down()


def _run_in_background(work: Callable[[Future[Host]], Any]) -> None:
    """Run `work` on a thread of its own, since the caller may be in an event loop, and wait for it.

    `work` puts its host into the future that it is given, so that Ctrl-C can wait for that host's calls in flight.
    """
    background, started = Background(), Future[Host]()
    done = background.start(work(started))
    try:
        done.result()
    except KeyboardInterrupt:
        if started.done() and (budget := (host := started.result()).budget):
            host.progress.say("Stopping once the calls in flight are recorded. Interrupt again to drop them.")
            budget.stop(Interrupted())
            with contextlib.suppress(KeyboardInterrupt):
                background.run(budget.drain())
        raise
    finally:
        done.cancel()
        background.stop()


def _project_for(
    cases: list[JsonObject] | None,
    roles: Mapping[str, ModelChoice],
    named: Mapping[str, ModelConfig],
    seed: int,
    arguments: Mapping[str, Mapping[str, Any]],
    settings: Mapping[str, Mapping[str, Any]],
) -> Project:
    """Build the project of a call. `arguments` override `settings`, and both override the defaults here.

    `cases` is None for traffic.
    """
    for name, table in settings.items():
        if name in _RESERVED_TABLES or not isinstance(table, Mapping):
            example = '{"limits": {"concurrency": 4}}'
            raise BadInput(f"settings: {name} cannot be set here. Give tables, as in {example}.")
    configs = {name: _FUNCTION_MODEL if callable(each) else config_of(each).as_json() for name, each in roles.items()}
    if taken := sorted(named.keys() & configs.keys()):
        raise BadInput(f"models: {taken[0]} is the name of a role. Choose another.")
    tables: dict[str, dict[str, Any]] = {
        "task": {"action_budget": 50, "objective": "score"},
        "limits": {"driver_seconds": 300},
        "authoring": _EMBEDDED_AUTHORING if configs.get("author", configs["actor"])["provider"] == "local" else {},
    }
    for name, table in [*settings.items(), *arguments.items()]:
        tables[name] = tables.get(name, {}) | {key: value for key, value in table.items() if value is not None}
    task = tables.pop("task") | {"id": _TASK_ID, "driver": "agent" if cases else "traffic"}
    models = {name: config.as_json() for name, config in named.items()} | configs
    fixed = {"seed": seed, "models": models, "roles": {name: name for name in configs}, "tasks": [task]}
    project = project_from(tables | fixed, "trinity.optimize")
    if cases is None or "instances" in tables.get("evaluation", {}):
        return project
    most = max(project.evaluation.instances, _MAX_TEST_CASES)  # A margin may need more.
    instances = min(max(_count_test_cases(cases, project.tasks[0]), 1), most)
    return project.model_copy(update={"evaluation": project.evaluation.model_copy(update={"instances": instances})})


def _count_test_cases(cases: list[JsonObject], task: Task) -> int:
    """Count the distinct cases that the test gets: a share of all, or those that the task's `split` field names."""
    names = [own[0] for own in wording_hashes(cases, task.split_keys, task.group)]
    if not isinstance(task.split, str):
        return int(_TEST_SHARE * len({*names}))
    parts = (str(AnySpelling(case).get(task.split)).strip().lower() for case in cases)
    return len({name for name, part in zip(names, parts, strict=True) if part == "test"})


def _require_callable(name: str, function: object, *arguments: str) -> None:
    if function is None:
        return
    try:
        if not callable(function):
            raise TypeError
        with contextlib.suppress(ValueError):  # It has no signature to check.
            inspect.signature(function).bind(*arguments)
    except TypeError:
        raise BadInput(f"{name} must be a function that takes ({', '.join(arguments)}).") from None


def _fingerprint(function: object) -> object:
    """A value that changes when the function's code is edited, but not when it only moves in its file."""
    function = function.func if isinstance(function, functools.partial) else function
    code = function if isinstance(function, CodeType) else getattr(function, "__code__", None)
    if code is None:
        return type(function).__name__
    # The order of a set's items differs between processes.
    constants = [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in code.co_consts]
    return [
        code.co_code.hex(),
        code.co_names,
        [_fingerprint(each) if isinstance(each, CodeType) else repr(each) for each in constants],
    ]


def _result_of(run: Path) -> Optimized:
    with verified_runs([run]) as [source]:
        metrics = metrics_of([source])
        diagnosis, costs = diagnose(source, metrics), episode_costs(source)
        sites = source.sites.get(_TASK_ID, ())
    assert source.test is not None and metrics.overall is not None and diagnosis is not None
    score, export = metrics.overall, run_export(run, source.stages)
    lines = [
        *diagnosis.lines(),
        *([f"The agent makes {len(sites)} kinds of call:{listing(sites)}"] if len(sites) > 1 else []),
        *([words.episode_change(*costs, metrics.runs[0].baseline)] if costs and not score.same_agent else []),
        f"Cost of the run: {words.cost(metrics.model_usage)}. For the report: trinity metrics {run} --html report.html",
        *(f"Warning: {PythonWording().of(warning)}" for warning in metrics.notices),
    ]
    summary = printable("\n".join(lines))
    figures = score.base, score.trained, score.gain, score.interval, score.verdict, score.cost_ratio
    return Optimized(*figures, export.export.served(_TASK_ID), metrics.judge, run, source.test.head, export, summary)
