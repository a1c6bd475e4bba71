"""Proving, without a model, that a right answer wins a task and a wrong one loses."""

import random
from collections.abc import Sequence
from functools import partial

from trinity.adapters.builtin.items import BUILT_IN_SCORERS
from trinity.adapters.builtin.written import missing_packages
from trinity.adapters.check import check_tasks, route_problem, with_fix
from trinity.adapters.environment import Environment, Environments
from trinity.adapters.playable import example_of, wins_blind
from trinity.adapters.scorer_trial import ScorerTrial, judge_trials
from trinity.config.task import Task
from trinity.core.data import JsonObject, Record, compact
from trinity.core.errors import BadInput, TechnicalFailure
from trinity.core.schemas import violation

#: How many cases are tried. A task that a model set up is tried on more rows, since nobody has looked at it.
_CASES, _STRICT_ROWS = 8, 40
_MAX_EXACT_CHARS = 200


class Proof(Record):
    #: What was seen to win and to lose.
    summary: str = ""
    #: Whether a right answer was seen to win. A scorer may need a model, or a row may hold no right answer.
    proven: bool = False
    warnings: tuple[str, ...] = ()
    #: Why the task cannot be run, and how to fix that.
    problem: str | None = None
    #: Packages that its code imports, and that the user would have to install.
    missing: tuple[str, ...] = ()


async def prove_task(environments: Environments, task: Task) -> Proof:
    """Check and prove a `dataset` or `written` task whose options a model wrote."""
    # Any other scorer names a function, which would run outside the sandbox.
    if task.driver == "dataset" and task.options.get("scorer", "exact") not in BUILT_IN_SCORERS:
        return Proof(problem=f"options.scorer must be one of {', '.join(BUILT_IN_SCORERS)}.")
    environment = environments.of(task)
    try:
        missing = () if task.written_source is None else missing_packages(task.written_source)
        if problem := (await check_tasks(environments, [task]))[task.id]:
            return Proof(problem=problem, missing=tuple(missing))
        return await prove(environment, await environment.manifest(task.options, _STRICT_ROWS, 0), strict=True)
    except TechnicalFailure as failure:
        return Proof(problem=with_fix(failure))
    except BadInput as error:
        return Proof(problem=str(error))


async def prove(environment: Environment, instances: Sequence[JsonObject], *, strict: bool) -> Proof:
    """Try a scorer, or a written driver. Raises BadInput if it is plainly broken, or with `strict` for any doubt."""
    if environment.task.driver == "written":
        # A small pool would not do: random play may well win a few seeds of a sound task.
        return await _prove_driver(environment, await environment.manifest(environment.task.options, _CASES, 0))
    proof = await _prove_scorer(environment, instances[: _STRICT_ROWS if strict else _CASES], strict)
    if strict and proof.warnings:
        raise BadInput(proof.warnings[0])
    if environment.task.is_model_written and not proof.proven:
        raise BadInput("no reply was seen to win. Let reference() return a winning reply for at least some rows.")
    return proof


async def _prove_scorer(environment: Environment, instances: Sequence[JsonObject], strict: bool) -> Proof:
    task, trials = environment.task, []
    for instance, other in zip(instances, [*instances[1:], instances[0]], strict=True):
        try:
            trials.append(await environment.try_scorer(instance, other))
        except TechnicalFailure as failure:
            if not task.has_own_agent:
                raise
            # The scorer may be waiting for something that only the agent does.
            trials.append(ScorerTrial(obstacle=str(failure)))
        if not trials[-1].replies:
            break
    summary, warnings = judge_trials(trials, task, strict=strict)
    if not (task.has_own_agent or task.is_model_written) and task.options.get("scorer") in (None, "exact", "contains"):
        answers = [await environment.reference_answer(each) for each in instances]
        if sum(len(str(each)) > _MAX_EXACT_CHARS for each in answers) > len(answers) / 2:
            warnings += [
                'no reply will match such long answers. Set options.answer_pattern, or scorer = "judge" or "f1".'
            ]
    proven = any(reply.kind == "right" and reply.won for trial in trials for reply in trial.replies)
    return Proof(summary=summary, proven=proven, warnings=tuple(warnings))


async def _prove_driver(environment: Environment, instances: Sequence[JsonObject]) -> Proof:
    world, budget, solved = environment.task.options, environment.task.action_budget, 0
    for instance in instances:
        for route in await environment.routes(world, instance):
            name = f"the {route.kind} route for {compact(instance)}"
            if problem := await route_problem(environment, route, instance):
                raise BadInput(f"{name} {problem}. Fix routes(), or how step() decides success.")
            if route.kind == "solution" and len(route.actions) > budget:
                raise BadInput(f"{name} takes {len(route.actions)} actions. Raise action_budget from {budget}.")
            solved += route.kind == "solution"
    if not solved:
        raise BadInput('no episode was seen to win. Let routes() return a "solution" for at least some seeds.')
    if len({(await environment.case(world, each)).id for each in instances}) == 1:
        raise BadInput("all seeds give the same first observation and solution. Let reset() depend on its seed.")
    at_random = partial(example_of, chance=random.Random(0))
    async with environment.session(world, instances[0]) as session:
        if violation(at_random(session.action_schema), session.action_schema):
            raise BadInput('no legal action could be guessed, so none was seen to lose. Add "examples" to its schema.')
    for instance in instances:
        if not await wins_blind(environment, world, instance, at_random, budget):
            return Proof(
                summary=f"Its solution wins on {solved} of {len(instances)} seeds, and random play loses.", proven=True
            )
    raise BadInput(f"random actions win on all {len(instances)} seeds. Report success only when the goal is reached.")
