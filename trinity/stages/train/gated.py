"""The train stage of the protocols with a gate: each iteration trains every node, parents first."""

import contextlib
from collections.abc import Sequence
from functools import partial

from trinity.config.project import Project
from trinity.core.concurrency import together
from trinity.core.notices import Detail, OptionName
from trinity.harness.export import Export
from trinity.harness.module import BARE, Harness
from trinity.harness.router import PastRecord, Routing, named_candidates
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.episodes import Analysis, Episode, Exploration
from trinity.ledger.records.training import Training
from trinity.runtime.calls import Unrecorded
from trinity.runtime.context import Context
from trinity.runtime.dry_run import DryRun
from trinity.runtime.evaluate import total
from trinity.stages.discover.splits import Quotas, small_gate
from trinity.stages.train.gate import Gate
from trinity.stages.train.search.node import NodeTrainer, Shared, TrainingParts
from trinity.stages.train.search.paper import Aborted
from trinity.stages.train.worlds.request import CreatorMemory


def quotas(parts: TrainingParts, project: Project) -> Quotas:
    settings, practice = project.training, project.exploration.episodes
    return Quotas(practice, practice, max(settings.iterations, 1) * settings.gate_pairs, parts.gate_cases(project))


async def train(
    parts: TrainingParts, context: Context, handoff: Handoff, exploration: Exploration, analysis: Analysis
) -> Training:
    sealed = {case.id for pools in handoff.pools.values() for case in pools.gate + pools.test}
    gate = Gate(context, {task: pools.gate for task, pools in handoff.pools.items()})
    exported = Export.model_validate(given).modules() if (given := context.project.given.export) else []
    dry_run = DryRun(context.sandbox, context.journal.artifacts)
    shared = Shared(context, parts, exploration, gate, dry_run, sealed, exported)
    trainers = [parts.search(shared, node, analysis.capability_of(node)) for node in analysis.nodes]
    finishing = await _finishing(context)
    await _warn_of_settings(parts, context, handoff)
    iterations, memory = context.project.training.iterations, CreatorMemory()
    context.progress.begin("train", iterations * len(trainers))
    with contextlib.suppress(Unrecorded, Aborted) if finishing else contextlib.nullcontext():
        for iteration in range(1, iterations + 1):
            memory += await _train_down(context, trainers, trainers[0], iteration, Harness(), memory)

    changes = sorted((change for trainer in trainers for change in trainer.changes), key=lambda each: each.iteration)
    if reused := sum(change.reused for change in changes):
        await context.warn(context.address.at(pool="gate"), f"A gate pool ran out, so {reused} pairs reused its cases.")
    # After --finish, a child may never have had its turn to inherit what its parent kept.
    candidates = [trainer for trainer in trainers if trainer.node.ending or finishing]
    # The author also reads the screening episodes of a world that was refused.
    attempts = [attempt for trainer in trainers for creator in trainer.creators for attempt in creator.attempts]
    return Training(
        harnesses={trainer.node.id: trainer.harness for trainer in trainers},
        changes=tuple(changes),
        routing=_routing(context.project, exploration, candidates, offers_bare=parts.offers_bare),
        world_cases=tuple(sorted({case.id for attempt in attempts for case in attempt.cases})),
        finished_early=finishing,
        worlds=tuple(attempt.program for attempt in attempts if attempt.program and not attempt.problem),
        skills=memory.skills,
        rules=memory.rules,
    )


async def _finishing(context: Context) -> bool:
    """Return whether `--finish` ended training. If so, allow only recorded replies, so it stops where they end."""
    if context.finish:
        await context.journal.record("finish", context.address, {})
    if context.journal.find("finish", context.address) is None:
        return False
    context.calls.close()
    context.watchdog.awake = False
    await context.warn(
        context.address,
        "Training was ended ",
        Detail("folder", "by ", OptionName("finish"), otherwise="early on request"),
        "; the test covers what was kept until then.",
    )
    return True


async def _warn_of_settings(parts: TrainingParts, context: Context, handoff: Handoff) -> None:
    """Warn of the protocol's caveat, and again of small gate pools: the gate's settings may differ from the split's."""
    project = context.project
    for task in project.tasks:
        if text := small_gate(task, handoff.pools[task.id], parts.gate_cases(project)):
            await context.warn(context.address.at(task=task.id), text)
    if text := parts.caveat(project):
        await context.warn(context.address.at(protocol=project.training.protocol), text)


async def _train_down(
    context: Context,
    trainers: list[NodeTrainer],
    trainer: NodeTrainer,
    iteration: int,
    inherited: Harness,
    memory: CreatorMemory,
) -> CreatorMemory:
    """Train a subtree and return what its Creators learnt. Siblings see that next iteration, to avoid a race."""
    new = CreatorMemory()
    if trainer.node.tasks:
        name = f"train {trainer.node.id}, iteration {iteration}"
        new = await context.tracker.task(name, partial(trainer.iterate, iteration, inherited, memory))
    context.progress.advance()
    children = (each for each in trainers if each.node.parent == trainer.node.id)
    below = (_train_down(context, trainers, child, iteration, trainer.harness, memory + new) for child in children)
    return sum(await together(below), new)


def _routing(project: Project, exploration: Exploration, trainers: list[NodeTrainer], *, offers_bare: bool) -> Routing:
    practice = {BARE: {task.id: exploration.of(task.id) for task in project.cohort("train")}}
    harnesses = {BARE: Harness()} if offers_bare else {}
    for trainer in trainers:
        harnesses.setdefault(trainer.harness.id, trainer.harness)
        if trainer.harness.modules:
            practice.setdefault(trainer.harness.id, {}).update(trainer.practice)
    records = [
        _record(episodes, name) for name, by_task in practice.items() for episodes in by_task.values() if episodes
    ]
    return Routing(candidates=named_candidates([*harnesses.values()]), records=tuple(records))


def _record(episodes: Sequence[Episode], harness: str) -> PastRecord:
    return PastRecord(
        task=episodes[0].task,
        opening=next((episode.steps[0].observation.text for episode in episodes if episode.steps), ""),
        harness=harness,
        wins=round(total(episodes), 2),
        episodes=len(episodes),
        cost=sum(episode.cost for episode in episodes),
    )
