"""Turn a routing plan, generated or the user's, into the cases that will be played."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from trinity.adapters.playable import Case
from trinity.config.plan import PREPARATION_WORLDS, Plan, PlannedTask, PreparationWorld, skill_file
from trinity.config.project import Project
from trinity.config.task import Cohort, Task
from trinity.core.data import JsonObject
from trinity.core.errors import BadInput, blaming_task
from trinity.core.notices import Detail, OptionName
from trinity.harness.hooks import ASKS_PER_STEP, TOOL_CALLS_PER_STEP
from trinity.harness.host_calls import MODULE_ASKS_PER_STEP
from trinity.harness.module import Harness
from trinity.harness.router import NONE, Candidate, Routing
from trinity.ledger.records.discovery import Handoff, Pools
from trinity.ledger.records.episodes import Pool
from trinity.ledger.records.results import RoutingEvidence
from trinity.runtime.context import Context
from trinity.runtime.player import EpisodeSpec
from trinity.stages.discover.register import Register
from trinity.stages.discover.splits import split_cases


class TaskVariant(Task):
    """A planned task: one of the project's, perhaps in another world, under another name or budget."""

    #: The id of the project's task.
    origin: str

    @property
    def benchmark(self) -> str:
        return self.origin


@dataclass(frozen=True)
class TaskPlan:
    """A planned task, ready to be played."""

    task: TaskVariant
    call_budget: int
    candidates: tuple[Candidate, ...]
    #: Preparation cases, each with its world. The router and the author of skills may see these.
    preparation: tuple[tuple[JsonObject, Case], ...]
    #: The practice cases on which the candidates are tried before the router chooses.
    tryouts: tuple[Case, ...]
    #: The cases that a skill is judged on, which no author sees.
    gate: tuple[Case, ...]
    test: tuple[Case, ...]
    #: The register's names for all that training saw. Only the user's own agent is checked against them.
    trained_on: frozenset[str]

    def specs(self, pool: Pool, cases: Iterable[Case], world: JsonObject | None = None) -> list[EpisodeSpec]:
        return [EpisodeSpec(self.task, pool, case, world, call_budget=self.call_budget) for case in cases]

    def test_specs(self) -> list[EpisodeSpec]:
        """Every trial of every test case, case by case."""
        trials = range(1, self.task.trials + 1)
        return [replace(spec, trial=trial) for spec in self.specs("test", self.test) for trial in trials]


@dataclass(frozen=True)
class FrozenTask:
    """All that is fixed about a task before its test."""

    plan: TaskPlan
    #: The router's choice, and the hash under which that was recorded.
    chosen: Candidate
    choice_hash: str
    #: The router gave no usable choice, and under the published protocol that loses every case.
    forfeit: bool
    skill: str
    #: Every candidate with its skill, if an arm needs them.
    candidates: list[Harness]
    #: What the user runs today.
    baseline: Harness
    routing: RoutingEvidence | None = None

    @cached_property
    def routed(self) -> Harness:
        """The harness that is tested against the baseline."""
        return self.chosen.harness.with_skill(self.skill)


def plans_of(project: Project, routing: Routing) -> tuple[Plan, ...]:
    """The user's plan, or else one for each cohort. Raises BadInput for one that does not fit the training."""
    if (given := project.given.plan) is None:
        splits: tuple[Cohort, ...] = ("train", "unseen")
        return tuple(_generate(project, routing, split) for split in splits if project.cohort(split))
    known = [task.id for task in project.cohort(given.plan.split)]
    for task in given.plan.tasks:
        if task.benchmark_id not in known:
            raise BadInput(
                f"The plan's tasks[{task.task_id}].benchmarkId: the project has no {given.plan.split} task "
                f"{task.benchmark_id!r}. Use one of: {', '.join(known)}."
            )
    harnesses = [candidate.harness.id for candidate in _candidates(given.plan, routing)]
    names = {skill_file(task.id, each.harness.id) for task in project.tasks for each in [*routing.candidates, NONE]}
    if stray := sorted(given.skills.keys() - names):
        raise BadInput(
            f"The plan's skillDirectory holds {stray[0]}, which names no task and harness. Name it "
            f"BENCHMARK.HARNESS.md, such as {skill_file(given.plan.tasks[0].benchmark_id, harnesses[-1])}."
        )
    return (given.plan,)


def _generate(project: Project, routing: Routing, split: Cohort) -> Plan:
    asks = MODULE_ASKS_PER_STEP * any(module.asks for each in routing.candidates for module in each.harness.modules)
    tasks = tuple(
        PlannedTask(
            task_id=task.id,
            benchmark_id=task.id,
            world=task.options,
            public_task=task.description[:10_000],
            budget=task.action_budget,
            # The most calls that the agent could make, so this budget is never reached.
            model_call_budget=task.action_budget * (ASKS_PER_STEP + TOOL_CALLS_PER_STEP + asks),
        )
        for task in project.cohort(split)
    )
    candidates = tuple(candidate.harness.id for candidate in routing.candidates)
    return Plan(protocol_id=project.training.protocol, split=split, candidates=candidates, tasks=tasks)


def _candidates(plan: Plan, routing: Routing) -> tuple[Candidate, ...]:
    known = {name: each for each in [NONE, *routing.candidates] for name in (each.name, each.harness.id)}
    if unknown := [name for name in plan.candidates if name not in known]:
        listed = ", ".join(f"{each.harness.id} ({each.name})" for each in routing.candidates)
        raise BadInput(
            f"The plan's candidates: this training run has no harness {unknown[0]!r}. Name the run that the plan was "
            f"made for, or use: {listed}."
        )
    return tuple({known[name].harness.id: known[name] for name in plan.candidates}.values())


def variant_of(project: Project, planned: PlannedTask) -> TaskVariant:
    origin = project.task(planned.benchmark_id)
    own = {"id": planned.task_id, "options": planned.world, "description": planned.public_task, "origin": origin.id}
    return TaskVariant.model_validate(origin.model_dump() | own | {"action_budget": min(planned.budget, 100_000)})


async def task_plans_of(
    context: Context,
    plans: Sequence[Plan],
    routing: Routing,
    handoff: Handoff,
    register: Register,
    gate_cases: int,
    tryouts: int,
) -> list[TaskPlan]:
    task_plans = []
    for plan in plans:
        for planned in plan.tasks:
            with blaming_task(planned.task_id):
                candidates = _candidates(plan, routing)
                wanted = tryouts * (len(candidates) > 1 and planned.task_id not in routing.settled)
                task_plans.append(await _task_plan(context, planned, candidates, handoff, register, gate_cases, wanted))
    return task_plans


async def _task_plan(
    context: Context,
    planned: PlannedTask,
    candidates: tuple[Candidate, ...],
    handoff: Handoff,
    register: Register,
    gate_cases: int,
    tryouts: int,
) -> TaskPlan:
    """Choose a task's cases to prepare on, to check a skill on, and to test on. No test case has been seen."""
    project, origin = context.project, context.project.task(planned.benchmark_id)
    task = variant_of(project, planned)
    environment = context.environments.of(task)
    if project.given.only_tests:
        # No skill is written. A router sees only how the first cases open, as it does in production.
        cases = handoff.pools[origin.id].test
        openings = tuple((task.options, case) for case in cases[:PREPARATION_WORLDS])
        return TaskPlan(
            task, planned.model_call_budget, candidates, openings, (), (), cases, _trained_on(task, register)
        )
    earlier = handoff.pools[origin.id] if planned.world == origin.options else Pools(practice=(), gate=(), test=())
    if earlier.disjoint and 0 < len(earlier.practice) < tryouts:
        # These are drawn before a longer test's further cases, so that no test takes one that a router has seen.
        more = await split_cases(environment, project.seed, {"practice": tryouts}, register, earlier)
        earlier = earlier.model_copy(update={"practice": more.practice})
    quotas: dict[Pool, int] = {"test": project.evaluation.instances}
    quotas |= {} if earlier.practice else {"practice": max(PREPARATION_WORLDS, tryouts)}
    # The owner of a task with a single case has been told that its test is not sealed.
    pools = await split_cases(environment, project.seed, quotas, register, earlier) if earlier.disjoint else earlier
    if not pools.test:
        raise BadInput(f"tasks[{task.id}]: it has no instance that training has not seen.")
    # Discovery has already warned of a task that could not even fill its first test pool.
    if (
        len(earlier.test) == handoff.instances
        and len(pools.test) < quotas["test"]
        and isinstance(task.split, str | None)
    ):
        await context.warn(
            context.address.at(task=task.id, pool="test"),
            f"{task.id} has {len(pools.test)} test cases, and not {quotas['test']}: training holds all the others. For "
            "a larger test, ",
            Detail(
                "folder",
                "split anew with another seed or ",
                OptionName("out"),
                otherwise="a new run has to split the cases anew",
            ),
            ".",
        )
    preparation = [(task.options, case) for case in (earlier.practice or pools.practice)[:PREPARATION_WORLDS]]
    if planned.preparation_worlds:
        preparation = [await _planned_case(context, task, each, register) for each in planned.preparation_worlds]
    prepared = {case.id: (world, case) for world, case in preparation}
    gate: tuple[Case, ...] = ()
    if gate_cases:
        spare = await split_cases(environment, project.seed, {"gate": gate_cases}, register, earlier)
        gate = tuple(case for case in spare.gate if case.id not in prepared)[:gate_cases]
    seen = _trained_on(task, register)
    tried = (earlier.practice or pools.practice)[:tryouts] if earlier.disjoint else ()
    return TaskPlan(task, planned.model_call_budget, candidates, (*prepared.values(),), tried, gate, pools.test, seen)


def _trained_on(task: Task, register: Register) -> frozenset[str]:
    return frozenset(key for key, pool in register.pools.items() if pool != "test" and task.has_own_agent)


async def _planned_case(
    context: Context, task: TaskVariant, planned: PreparationWorld, register: Register
) -> tuple[JsonObject, Case]:
    """Open a preparation case that the user's plan names, and register it as seen. Raises BadInput for a test case."""
    world = task.options if planned.world is None else planned.world
    environment = context.environments.of(task.model_copy(update={"options": world}))
    case = await environment.case(world, planned.instance)
    if register.pools.get(key := await register.identify(environment, case)) == "test":
        raise BadInput(f"The plan's tasks[{task.id}].preparationWorlds: one is a test case. Choose another.")
    register.enter({key: "practice"})
    return world, case
