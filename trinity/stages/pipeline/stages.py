"""The stages, and what each reads."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from trinity.core.data import digest
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.episodes import Analysis, Exploration, StageOutput
from trinity.ledger.records.results import Profile, Results, TeamResults, VersionResults
from trinity.ledger.records.training import Training
from trinity.runtime.context import Context
from trinity.stages.analyse import analyse
from trinity.stages.cost.stage import measure_members
from trinity.stages.discover.stage import discover
from trinity.stages.explore import explore, explore_unseen
from trinity.stages.pipeline.estimate import test_calls
from trinity.stages.pipeline.protocols import protocol_of
from trinity.stages.route.compare import compare, evaluate_export
from trinity.stages.route.stage import route
from trinity.stages.team.train_conductor import train_conductor
from trinity.stages.team.train_coordinator import train_coordinator
from trinity.stages.team.training import profile_team


@dataclass(frozen=True)
class Stage:
    #: Takes a context, then the output of each stage in `needs`.
    run: Callable[..., Awaitable[StageOutput]]
    needs: tuple[str, ...]
    output: type[StageOutput]


async def _discover(context: Context) -> Handoff:
    return await discover(context, protocol_of(context.project).quotas(context.project))


async def _analyse(context: Context, handoff: Handoff, exploration: Exploration) -> Analysis:
    project = context.project
    analysis = await analyse(protocol_of(project).analysis(project), context, exploration)
    if project.training.goal == "cost" or not project.profiles_pool:
        return analysis
    context.player.agents.recall(exploration.episodes)
    return analysis.model_copy(update={"members": await measure_members(context, handoff, exploration)})


async def _train(context: Context, handoff: Handoff, exploration: Exploration, analysis: Analysis) -> Training:
    context.budget.reserve_for_test(*test_calls(context.project, handoff, exploration, analysis))
    context.player.agents.recall(exploration.episodes)
    training = await protocol_of(context.project).train(context, handoff, exploration, analysis)
    explored = [episode for episode in exploration.episodes if episode.shown]
    shown = context.player.shown | {str(episode.shown) for episode in explored}
    own_agent = digest([[episode.shown, episode.settings] for episode in explored])[:16] if explored else None
    for task in context.project.tasks:
        if mistaken := context.player.agents.mistaken_names(task):
            context.player.agents.actor_names[task.id] = ()
            await context.warn(
                context.address.at(task=task.id, about="names"),
                f"In exploration the agent asked only for {mistaken[0]}, so the actor answered that during training. "
                f"It has since asked for the actor too, so the test sends {mistaken[0]} to its own model. To train on "
                "that model, raise exploration.episodes.",
            )
    seen = {"shown": tuple(sorted(shown)), "own_agent": own_agent, "actor_names": context.player.agents.actor_names}
    return training.model_copy(update=seen)


async def _route(context: Context, handoff: Handoff, training: Training) -> Results:
    context.player.agents.actor_names |= training.actor_names
    return await route(protocol_of(context.project).routing, context, handoff, training)


async def _evaluate(context: Context, handoff: Handoff) -> Results:
    return await evaluate_export(protocol_of(context.project).routing, context, handoff)


async def _compare(context: Context, handoff: Handoff) -> VersionResults:
    return await compare(protocol_of(context.project).routing, context, handoff)


STAGES = {
    "discover": Stage(_discover, (), Handoff),
    "explore": Stage(explore, ("discover",), Exploration),
    "analyse": Stage(_analyse, ("discover", "explore"), Analysis),
    "train": Stage(_train, ("discover", "explore", "analyse"), Training),
    "explore-unseen": Stage(explore_unseen, ("discover", "train"), Exploration),
    "route": Stage(_route, ("discover", "train"), Results),
    "evaluate": Stage(_evaluate, ("discover",), Results),
    "compare": Stage(_compare, ("discover",), VersionResults),
    "profile": Stage(profile_team, ("discover",), Profile),
    "coordinator": Stage(train_coordinator, ("discover", "profile"), TeamResults),
    "conductor": Stage(train_conductor, ("discover", "profile"), TeamResults),
}
#: By stage, the earlier one whose replies and episodes it shares.
SHARED_STAGE = {"train": "explore", "coordinator": "profile", "conductor": "profile"}


def before(name: str) -> list[str]:
    """Every stage that this one depends on, directly or not, in order."""
    found = {each for need in STAGES[name].needs for each in (*before(need), need)}
    return [stage for stage in STAGES if stage in found]
