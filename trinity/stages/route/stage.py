"""The route stage: freeze the plan, then each task's harness and skill, and only then play the sealed test."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from trinity.config.plan import PREPARATION_WORLDS, Plan, skill_file
from trinity.config.project import Project
from trinity.core.concurrency import together
from trinity.core.data import compact, digest
from trinity.core.errors import TechnicalFailure
from trinity.core.text import clip
from trinity.harness.export import Export, baseline_of
from trinity.harness.module import SKILL, Harness
from trinity.harness.router import NONE, Candidate, Choice, HarnessPick, PublicTask, RouterSettings, Routing, choose
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.episodes import Pool
from trinity.ledger.records.results import OfferEvidence, Results, RoutingEvidence
from trinity.ledger.records.training import Training
from trinity.models.structured import ReplyFormat
from trinity.runtime.context import Context
from trinity.stages.discover.register import register_after
from trinity.stages.route.plans import FrozenTask, TaskPlan, plans_of, task_plans_of
from trinity.stages.route.sealed_test import play_sealed_test
from trinity.stages.route.skills import Skills
from trinity.stages.route.tryouts import try_out

#: The router sees the first observations of this many preparation cases.
_OPENINGS = 3


@dataclass(frozen=True)
class RoutingMethod:
    """The parts of routing that a protocol picks."""

    #: Whether skills are written when the project does not say.
    skills_by_default: Callable[[Project], bool]
    #: As published, skills are used unchecked, the router is offered even candidates that practice has clearly beaten,
    #: and a task for which it gives no usable choice loses every case instead of running bare.
    as_published: bool = False
    #: On how many practice cases of a task the candidates are tried, if training has not chosen for it.
    tryouts: int = 0

    def prepares_skills(self, project: Project) -> bool:
        return self.skills_by_default(project) if project.evaluation.skills is None else project.evaluation.skills

    def router_settings(self, project: Project) -> RouterSettings:
        limits = project.authoring
        return RouterSettings(
            max_tokens=limits.max_tokens, opening_chars=limits.evidence_chars // 4, prunes=not self.as_published
        )


async def route(method: RoutingMethod, context: Context, handoff: Handoff, training: Training) -> Results:
    given, routing = context.project.given.plan, training.routing
    writes, checks = method.prepares_skills(context.project), not method.as_published
    gate_cases = PREPARATION_WORLDS if writes and checks else 0
    plans, task_plans = await _freeze_plans(context, routing, handoff, training.seen(), gate_cases, method.tryouts)
    supplied = _skills_of_today(context, task_plans) | (given.skills if given else {})
    skills = Skills(context, task_plans, supplied, writes=writes, checks=checks)
    tasks = await together(_freeze_task(method, context, each, routing, skills) for each in task_plans)
    return await play_sealed_test(context, routing, plans, tasks, training.own_agent)


async def freeze_as_deployed(
    method: RoutingMethod, context: Context, handoff: Handoff
) -> tuple[tuple[Plan, ...], list[FrozenTask]]:
    """Give each task the harness and the skill that the project's export has for it. Without an export it is bare."""
    tasks = context.project.tasks
    routing, chosen = Routing(candidates=(NONE,), records=()), {task.id: (NONE, "") for task in tasks}
    if context.project.given.export:
        export = Export.model_validate(context.project.given.export)
        # `optimize` names its one task itself, so the same agent may have another name in a project.
        only = next(iter(export.tasks)) if len(export.tasks) == len(tasks) == 1 and tasks[0].has_own_agent else None
        routing, chosen = export.routing, {task.id: own for task in tasks if (own := export.routed(only or task.id))}
        context.player.agents.aliases = tuple(name for task in export.tasks.values() for name in task.actor_names or ())
    plans, task_plans = await _freeze_plans(context, routing, handoff, {}, 0, 0)
    supplied = {skill_file(task, own.harness.id): skill for task, (own, skill) in chosen.items()}
    skills, exported = Skills(context, task_plans, supplied), {task: own for task, (own, _) in chosen.items()}
    return plans, await together(
        _freeze_task(method, context, each, routing, skills, exported.get(each.task.id)) for each in task_plans
    )


def _skills_of_today(context: Context, task_plans: Sequence[TaskPlan]) -> dict[str, str]:
    """A harness that training left as it is served today keeps its skill, so that it stays the same agent."""
    served = {each.task.benchmark: baseline_of(context.project, each.task.benchmark) for each in task_plans}
    return {
        skill_file(task, harness.without_skill().id): skill.prompt
        for task, harness in served.items()
        if (skill := harness.find(SKILL))
    }


async def _freeze_plans(
    context: Context, routing: Routing, handoff: Handoff, trained_on: Mapping[str, Pool], gate_cases: int, tryouts: int
) -> tuple[tuple[Plan, ...], list[TaskPlan]]:
    """Choose every task's cases, and record the plans with the cases that preparing them will show to a model."""
    plans, register = plans_of(context.project, routing), await register_after(handoff, context)
    register.enter(trained_on)
    known = dict(register.pools)
    task_plans = await task_plans_of(context, plans, routing, handoff, register, gate_cases, tryouts)
    for plan in plans:
        await context.journal.record("plan", context.address.at(split=plan.split), plan.as_json())
    if seen := {key: pool for key, pool in register.pools.items() if pool not in ("test", known.get(key))}:
        await context.journal.record("seen", context.address, {"cases": {**seen}})
    if not context.project.given.only_tests:
        context.progress.begin("route", len(task_plans))
    return plans, task_plans


async def _freeze_task(
    method: RoutingMethod,
    context: Context,
    task_plan: TaskPlan,
    routing: Routing,
    skills: Skills,
    exported: Candidate | None = None,
) -> FrozenTask:
    """Choose the task's harness, unless an export has, and record the choice with its hash. Then get the skills."""
    task, address = task_plan.task, context.address.at(task=task_plan.task.id)
    if (recorded := context.journal.find("choice", address)) is None:
        choice, evidence = (
            (Choice(candidate=exported), None) if exported else await _ask_router(method, context, task_plan, routing)
        )
        harness = choice.candidate.harness.id
        recorded = {"task": task.id, "name": choice.candidate.name, "harness": harness, "fallback": choice.fallback}
        recorded["hash"] = digest([task.id, harness, choice.fallback, [case.id for case in task_plan.test]])
        recorded |= {"evidence": evidence.as_json()} if evidence else {}
        await context.journal.record("choice", address, recorded)
    if not context.project.given.only_tests:
        context.progress.advance()

    chosen = next(each for each in [*task_plan.candidates, NONE] if each.harness.id == recorded["harness"])
    needs_all = {"random", "oracle"} & {*context.project.evaluation.arms}
    others = [each.harness for each in task_plan.candidates if needs_all]
    skill, *other_skills = await together(skills.of(task_plan, harness) for harness in [chosen.harness, *others])
    return FrozenTask(
        plan=task_plan,
        chosen=chosen,
        choice_hash=recorded["hash"],
        forfeit=recorded["fallback"] and method.as_published,
        skill=skill,
        candidates=[*map(Harness.with_skill, others, other_skills)],
        baseline=baseline_of(context.project, task.benchmark),
        routing=recorded.get("evidence") and RoutingEvidence.model_validate(recorded["evidence"]),
    )


async def _ask_router(
    method: RoutingMethod, context: Context, task_plan: TaskPlan, routing: Routing
) -> tuple[Choice, RoutingEvidence | None]:
    project, address = context.project, context.address.at(task=task_plan.task.id)

    async def ask(prompt: str, wanted: ReplyFormat[HarnessPick], images: Sequence[bytes]) -> HarnessPick | None:
        return await context.authors.ask(address, "author", prompt, wanted, images=images, may_miss=True)

    public, settings = await _public_task(context, task_plan), method.router_settings(project)
    records = (*routing.records, *await try_out(context, task_plan, public.opening))
    routing = routing.model_copy(update={"candidates": task_plan.candidates, "records": records})
    choice = await choose(public, routing, settings, context.sandbox, ask, most := project.images_for("author"))
    if choice.fallback:
        consequence = "it counts as lost, as published" if method.as_published else "it runs bare"
        await context.warn(address, f"The router gave no usable choice for {task_plan.task.id}, so {consequence}.")
    if not choice.offers:
        return choice, None
    return choice, RoutingEvidence(
        reason=choice.reason,
        opening=clip(public.opening, settings.opening_chars),
        images=tuple(map(context.journal.artifacts.put, public.images[:most])),
        offers=tuple(
            OfferEvidence(
                name=each.candidate.name,
                harness=each.candidate.harness.id,
                records=each.records,
                remark=next(iter(each.remarks), ""),
            )
            for each in choice.offers
        ),
    )


async def _public_task(context: Context, task_plan: TaskPlan) -> PublicTask:
    """Return what the router sees of a task. It is recorded, since a live environment could differ on a resume."""
    task, address = task_plan.task, context.address.at(task=task_plan.task.id)
    if recorded := context.journal.find("public-task", address):
        return PublicTask.model_validate_json(compact(recorded["task"]))
    openings = []
    for world, case in task_plan.preparation[:_OPENINGS]:
        with contextlib.suppress(TechnicalFailure):
            async with context.environments.of(task).session(world, case.instance) as session:
                openings.append((session.observation, session.action_schema))
    public = PublicTask(id=task.id, description=task.description, openings=tuple(openings))
    await context.journal.record("public-task", address, {"task": public.as_json()})
    return public
