"""Which test cases are independent evidence, judged by their groups and by what the model was really shown."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from trinity.core.grouping import clusters
from trinity.ledger.records.episodes import Episode
from trinity.runtime.context import Context
from trinity.stages.discover.register import group_of
from trinity.stages.route.plans import TaskPlan


class Independence(NamedTuple):
    #: For each case that is not independent of some others, the first of them.
    groups: dict[str, str]
    #: The cases that showed the model what a training case did. They are not scored.
    practised: set[str]


async def independent_cases(context: Context, plan: TaskPlan, episodes: Sequence[Episode]) -> Independence:
    """The split goes by a case's fields, so it misses repeats that only the agent's requests reveal.

    `episodes` must hold both arms, so that whether a case counts does not depend on which arm did better.
    """
    task, cases = plan.task, [case.id for case in plan.test]
    links = [(each.case.id, each.shown) for each in episodes if each.shown]
    trained_on = plan.trained_on | context.player.shown
    practised = {case for case, shown in links if shown in trained_on}
    repeated = len(practised)
    links += [(case.id, group) for case in plan.test if (group := group_of(task, case))]
    if len(practised) == len(cases):
        # A test with no case would have no figures. One case gives them, and can prove nothing.
        links, practised = [*links, *((case, "practised") for case in cases)], set()
        outcome = "count as one"
    else:
        outcome = "are left out"
    if repeated:
        await context.warn(
            context.address.at(task=task.id, cases="repeated"),
            f"{repeated} of the {len(cases)} test cases of {task.id} showed the model the same as a training case, so "
            f"they {outcome}. To keep such cases in one pool, name a field that they share as the task's `group`.",
        )
    first = clusters([case for case in cases if case not in practised], links)
    sizes = Counter(first.values())
    return Independence({case: group for case, group in first.items() if sizes[group] > 1}, practised)
