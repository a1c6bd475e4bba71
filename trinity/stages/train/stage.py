"""The train stage: train every node of the capability tree, parents first, and sum the results up for the router."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from trinity.config.task import Task
from trinity.core.concurrency import together
from trinity.core.errors import blaming_task
from trinity.core.notices import Detail, OptionName
from trinity.core.text import counted
from trinity.harness.examples import SolvedCase
from trinity.harness.export import Export, baseline_of
from trinity.harness.module import Harness
from trinity.harness.router import PastRecord, Routing, named_candidates
from trinity.harness.sites import UNKNOWN
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.episodes import Analysis, Exploration
from trinity.ledger.records.training import SearchSummary, Training, WorldAccount
from trinity.runtime.context import Context
from trinity.stages.explore import with_sites
from trinity.stages.train.archive import Archive, TrainingCandidate
from trinity.stages.train.loop import NodeTrainer, TrainingMethod
from trinity.stages.train.periods import budget_periods
from trinity.stages.train.solved import SOLVED_CHARS
from trinity.stages.train.state import NodeState, TrainingState
from trinity.stages.train.worlds.builder import WorldBuilder


async def train(
    method: TrainingMethod, context: Context, handoff: Handoff, exploration: Exploration, analysis: Analysis
) -> Training:
    exploration = with_sites(context, exploration)  # That of an earlier release has none yet.
    project, archive = context.project, Archive(exploration.sites)
    archive.enter(archive.bare, exploration.episodes)
    references = {task.id: await _reference_answers(context, task, handoff) for task in project.cohort("train")}
    builder = WorldBuilder(context, handoff, exploration, analysis, archive, references, method.world_checks)
    export = Export.model_validate(project.given.export) if project.given.export else None
    state = TrainingState(context, handoff, exploration, analysis, archive, builder, references, export)
    trainers = _trainers(method, state)
    if context.finish:
        context.calls.close()
        context.watchdog.awake = False

    for period in budget_periods(context, archive):
        state.period = period
        with period.running():
            await _train_nodes(method, state, [*dict.fromkeys(trainers.values())])
    if finished_early := period.end.stopped_at is not None:
        await context.warn(
            period.address,
            "Training was ended ",
            Detail("folder", "by ", OptionName("finish"), otherwise="early on request"),
            "; the test covers the best harness until then.",
        )
    if unknown := sum(step.site == UNKNOWN for _, episode in archive.readable for step in episode.steps):
        await context.warn(
            context.address.at(site=UNKNOWN),
            f"In practice, the agent made {counted(unknown, 'call')} of a kind that exploration did not see, which no "
            "harness reaches. To have that kind found, raise exploration.episodes.",
        )
    if reused := sum(change.reused for each in trainers.values() for change in each.rule.gated_changes):
        await context.warn(context.address.at(pool="gate"), f"A gate pool ran out, so {reused} pairs reused its cases.")
    return _training(method, state, trainers, finished_early=finished_early)


async def _reference_answers(context: Context, task: Task, handoff: Handoff) -> list[SolvedCase]:
    """Return the task's practice cases with their answers, if its driver gives any. Raises BadInput."""
    environment, cases, solved = context.environments.of(task), handoff.pools[task.id].practice, []
    with blaming_task(task.id):
        answers = await together(environment.reference_answer(case.instance) for case in cases)
        for case, answer in zip(cases, answers, strict=True):
            if answer is not None:
                async with environment.session(task.options, case.instance) as session:
                    solved.append(SolvedCase(case=case.id, text=session.observation.text[:SOLVED_CHARS], answer=answer))
    return solved


def _trainers(method: TrainingMethod, state: TrainingState) -> dict[str, NodeTrainer]:
    """Make a trainer for each node that has tasks, parents first."""
    trainers: dict[str, NodeTrainer] = {}
    for node in (each for each in state.analysis.nodes if each.tasks):
        parent = trainers.get(node.parent or "")
        # Two searches over the same tasks would only split one budget.
        if parent and parent.node.task_ids == {*node.tasks} and not method.takes_turns:
            trainers[node.id] = parent
            parent.node.tree_nodes.append(node)
        else:
            trainers[node.id] = NodeTrainer(method, NodeState(state, node), parent)
    return trainers


async def _train_nodes(method: TrainingMethod, state: TrainingState, trainers: Sequence[NodeTrainer]) -> None:
    context = state.context
    if method.takes_turns:
        iterations = context.project.training.iterations
        context.progress.begin("train", iterations * len(trainers))
    else:
        iterations = 1
        context.progress.begin("train", max((await state.period.allowance()).episodes - int(state.archive.paid), 0))
    for iteration in range(1, iterations + 1):
        state.iteration = iteration
        for place, trainer in enumerate(trainers):
            share = len(trainer.node.tasks) / sum(len(later.node.tasks) for later in trainers[place:])
            name = (
                f"train {trainer.node.id}, iteration {iteration}" if method.takes_turns else f"search {trainer.node.id}"
            )
            await context.tracker.task(name, partial(trainer.train, share))


def _training(
    method: TrainingMethod, state: TrainingState, trainers: Mapping[str, NodeTrainer], *, finished_early: bool
) -> Training:
    """Put the stage's output together."""
    builder, distinct = state.builder, [*dict.fromkeys(trainers.values())]
    ends = {task: trainers[node.id] for node in state.analysis.nodes for task in node.ending}
    chosen = {task: _harness_for(state, task, each.rule.delivered_to(task)) for task, each in ends.items()}
    offered = [Harness()] * method.offers_bare + [*chosen.values()]
    if method.takes_turns and finished_early:
        # A child may never have had its turn to inherit what its parent kept.
        offered += [each.rule.delivered().harness for each in distinct]
    deliveries = [
        delivery
        for each in dict.fromkeys(ends.values())
        for delivery in each.rule.deliveries([task for task in ends if ends[task] is each])
    ]
    delivered = [each.rule.delivered() for each in ends.values()]
    worlds = tuple(_with_outcome(account, state.archive, delivered) for account in builder.accounts)
    changes = (change for each in distinct for change in each.rule.gated_changes)
    # A proposer also reads the screening episodes of a world that was refused.
    world_cases = {case.id for attempt in builder.attempts for case in attempt.cases}
    world_cases |= {spec.case.id for world in state.archive.worlds for spec in world.cases}
    gains = {number: gain for each in distinct for number, gain in each.rule.gains().items()}
    search = SearchSummary(episodes=round(state.archive.paid), deliveries=tuple(deliveries), worlds=worlds, gains=gains)
    return Training(
        harnesses={node: each.rule.delivered().harness for node, each in trainers.items()},
        changes=tuple(sorted(changes, key=lambda each: each.iteration)),
        routing=_routing(state, offered, {} if method.takes_turns else chosen),
        world_cases=tuple(sorted(world_cases)),
        finished_early=finished_early,
        worlds=tuple(attempt.program for attempt in builder.attempts if attempt.program and not attempt.problem),
        skills=builder.memory.skills,
        rules=builder.memory.rules,
        search=search if deliveries else None,
    )


def _harness_for(state: TrainingState, task: str, delivered: TrainingCandidate) -> Harness:
    """The delivered harness. If that is bare, a task keeps the harness that it has today unless that one lost."""
    today = baseline_of(state.context.project, task).without_skill()
    tried = (each for each in state.archive.candidates if task in each.tasks and each.problem is None)
    has_lost = any(each.harness.id == today.id for each in tried)
    return today if delivered.harness.is_bare and not has_lost else delivered.harness


def _routing(state: TrainingState, offered: Sequence[Harness], settled: Mapping[str, Harness]) -> Routing:
    """Tell the router how each offered harness did on the real cases of each task. It is not asked about `settled`."""
    harnesses = {harness.id: harness for harness in offered}
    played = defaultdict(list)
    for candidate in state.archive.candidates:
        if (harness := candidate.harness).id in harnesses or harness.is_bare:
            for (task, case, _), each in state.archive.results[candidate].items():
                if each.world is None and each.score is not None and case not in candidate.seen:
                    played[task, harness.id].append((each.score, each.cost))
    records = [
        PastRecord(
            task=task,
            opening=next((each.steps[0].observation.text for each in state.exploration.of(task) if each.steps), ""),
            harness=harness,
            wins=round(sum(score for score, _ in results), 2),
            episodes=len(results),
            cost=sum(cost for _, cost in results),
        )
        for (task, harness), results in played.items()
    ]
    return Routing(
        candidates=named_candidates([*harnesses.values()]),
        records=tuple(records),
        settled={task: harness.id for task, harness in settled.items()},
    )


def _with_outcome(account: WorldAccount, archive: Archive, delivered: Sequence[TrainingCandidate]) -> WorldAccount:
    """Add to a world's account which proposals read it, and what of it was delivered."""
    cases = {spec.case.id for world in archive.worlds if world.number == account.number for spec in world.cases}
    readers = [each.number for each in archive.candidates if each.origin == "proposal" and each.read & cases]
    examples = {case.case for each in delivered if each.harness.examples for case in each.harness.examples.cases}
    return account.model_copy(
        update={
            "read_for": tuple(readers),
            "delivered": tuple(number for number in readers if any(number in each.changes for each in delivered)),
            "examples": len(examples & cases),
        }
    )
