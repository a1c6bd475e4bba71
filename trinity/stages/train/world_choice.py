"""Which task of a node gets a world, and when. Worlds pay where they break a harness that looks finished.

On pictures they have been measured to. On text they have added nothing, so there they come last and are rationed.
"""

from statistics import fmean

from trinity.stages.train.archive import TrainingCandidate
from trinity.stages.train.races import WORLD_PAIRS
from trinity.stages.train.state import NodeState

#: A task with fewer practice and gate cases than this has few.
_PLENTY = 80
#: The most worlds for one task, and the spare episodes without which none is begun.
MOST_WORLDS, _LEAST_SPARE = 2, 24
#: Unless the project asks for worlds, those on text may take this share of the tokens.
_TEXT_SHARE = 0.05


async def task_due_a_world(node: NodeState, leader: TrainingCandidate, *, stuck: bool) -> str | None:
    """The weakest task that is due a world now. `stuck` says that the last round of practice found nothing to fix."""
    settings = node.project.training
    # A user who brings a proposer does not expect requests to the author, unless they asked for worlds.
    if not settings.world_attempts or (settings.proposer and not _are_asked_for(node)):
        return None
    if node.budget.spare < _LEAST_SPARE:
        return None

    def success(task: str) -> float:
        return fmean([each.score or 0 for each in node.standings.results(leader) if each.slot.task == task] or [0])

    # A task's harness is finished at the node where its path ends, so that is where it is worth breaking.
    ending = [task for each in node.tree_nodes for task in each.ending]
    for task in sorted(node.tree_node.tasks if settings.worlds_first else ending, key=success):
        if await _is_due(node, leader, task, stuck=stuck):
            return task
    return None


async def _is_due(node: NodeState, leader: TrainingCandidate, task: str, *, stuck: bool) -> bool:
    builder, pools = node.training.builder, node.training.handoff.pools[task]
    generates, built = await builder.generates_cases(task), sum(each.task == task for each in builder.accounts)
    if built and not (generates and built < MOST_WORLDS and _has_mastered_world(node, leader, task)):
        return False
    if node.project.training.worlds_first:
        return True
    # An own agent can play only generated cases. A user who asked for worlds is told that there are none.
    if node.project.task(task).has_own_agent and not (generates or _are_asked_for(node)):
        return False
    has_few = generates and len({case.id for case in pools.practice + pools.gate}) < _PLENTY
    losing = {each.task for each in node.latest(leader, "practice") if each.value < 1}
    if any(step.observation.images for each in node.training.exploration.of(task) for step in each.steps):
        return has_few or (stuck and task not in losing)
    looks_finished = not losing and (stuck or (has_few and node.wins_practice(leader)))
    return looks_finished and (_are_asked_for(node) or _is_within_ration(node))


def _are_asked_for(node: NodeState) -> bool:
    return node.project.training.worlds != "any" or node.project.training.worlds_first


def _has_mastered_world(node: NodeState, leader: TrainingCandidate, task: str) -> bool:
    """Whether the task's last world led to a change that was kept, and has no loss left to show."""
    last = next((each for each in node.worlds if each.task == task), None)
    played = [each for each in node.latest(leader, "world") if each.task == task]
    return last in node.archive.worlds_among(leader.seen) and bool(played) and all(each.value >= 1 for each in played)


def _is_within_ration(node: NodeState) -> bool:
    """A world is taken to cost two full readings, and the episodes that find its losses and judge one change."""
    tokens = [each.tokens or 0 for each in node.archive.scores if not each.is_copy]
    a_world = 2 * node.project.authoring.reading_tokens + 4 * WORLD_PAIRS * fmean(tokens)
    worlds = len(node.training.builder.accounts) + 1
    return worlds * a_world <= _TEXT_SHARE * (sum(tokens) + node.context.authors.tokens)
