"""The explore stage: the bare agent plays each task's practice cases, which also shows an own agent's call sites."""

from trinity.config.task import Cohort
from trinity.core.concurrency import together
from trinity.core.notices import Detail
from trinity.harness.module import Harness, listing
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.episodes import Episode, Exploration, StageOutput
from trinity.runtime.context import Context
from trinity.runtime.evaluate import require_some_scored, run_batch
from trinity.runtime.player import EpisodeSpec
from trinity.stages.site_finding import sites_of

#: The limit on episodes passed to later stages, which hold them all in memory. An author reads only a few.
MOST_HANDED_ON = 5000


async def explore(context: Context, handoff: Handoff, cohort: Cohort = "train") -> Exploration:
    """Play the bare agent on the cohort's tasks, and return its episodes with those from the tasks' logs."""
    count, bare = context.project.exploration.episodes, Harness()
    cases = {
        task.id: [EpisodeSpec(task, "practice", case) for case in handoff.pools[task.id].practice[:count]]
        for task in context.project.cohort(cohort)
    }
    context.progress.begin(context.address, sum(map(len, cases.values())))
    kept = MOST_HANDED_ON // max(len(cases), 1)
    if any(len(batch) > kept for batch in cases.values()):
        first = f"the first {kept} episodes of each task."
        warning = Detail(
            "folder",
            f"runs.json and later stages get {first} The ledger holds them all.",
            otherwise=f"Training read only {first}",
        )
        await context.warn(context.address, warning)
    tables = await together(run_batch(context, f"explore {task}", [bare], own, kept) for task, own in cases.items())
    batches = [table[bare] for table in tables]
    episodes = tuple(episode for batch in batches for episode in batch)
    require_some_scored("episode", [episodes])
    context.watchdog.require_answers()
    for task, batch in zip(cases, batches, strict=True):
        # The user cannot be expected to fix a discovered task, so the run goes on if one has no scored episode.
        if task not in {found.id for found in handoff.tasks}:
            require_some_scored(f"episode of {task}", [batch])
        await _warn_of_invalid_actions(context, task, batch)
    logged = (episode for task, logs in handoff.logs.items() if task in cases for episode in logs.episodes)
    exploration = Exploration(episodes=episodes, logged=tuple(logged))
    return with_sites(context, exploration) if cohort == "train" else exploration


def with_sites(context: Context, exploration: Exploration) -> Exploration:
    """Find and show the sites of each own agent, unless they are known, and number each step by its site.

    Raises BadInput if it is unclear which site to train.
    """
    found = dict(exploration.sites)
    for task in context.project.cohort("train"):
        if task.has_own_agent and task.id not in found:
            found[task.id] = sites = sites_of(task, exploration.of(task.id), context.project.model_for("actor").model)
            if len(sites) > 1:
                context.progress.say(f"{task.id} makes {len(sites)} kinds of call:{listing(sites)}")
    episodes = tuple(each.with_sites(found.get(each.task, ())) for each in exploration.episodes)
    return exploration.model_copy(update={"episodes": episodes, "sites": found})


async def _warn_of_invalid_actions(context: Context, task: str, episodes: list[Episode]) -> None:
    """Warn if most episodes had an invalid action: a misconfigured agent would make any harness look good."""
    problems = [step.decision.problem for episode in episodes for step in episode.steps if step.decision.problem]
    if 2 * len(problems) > len(episodes):
        await context.warn(
            context.address.at(task=task),
            f"The bare agent gave no valid action in {len(problems)} of {len(episodes)} episodes of {task}: "
            f"{problems[0]}. If its set-up is at fault, fix it and start a new run.",
        )


async def explore_unseen(context: Context, handoff: Handoff, _sealed_training: StageOutput) -> Exploration:
    """Explore the unseen tasks. It takes the training's output so that it cannot run before training is sealed."""
    return await explore(context, handoff, "unseen")
