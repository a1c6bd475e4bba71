"""Before the router chooses for a task that was not trained on, the candidates play some of its practice cases."""

from trinity.harness.router import PastRecord
from trinity.ledger.records.episodes import Episode
from trinity.runtime.context import Context
from trinity.runtime.evaluate import compare, total
from trinity.stages.route.plans import TaskPlan

TRYOUTS = 12


async def try_out(context: Context, plan: TaskPlan, opening: str) -> list[PastRecord]:
    """All candidates play half of the cases. The better half of them and the bare agent play the others too.

    A candidate that changes nothing here shares the bare agent's replies, and costs nothing.
    """
    specs, left = plan.specs("practice", plan.tryouts), [each.harness for each in plan.candidates]
    played: dict[str, list[Episode]] = {each.id: [] for each in left}
    for cases in filter(None, [specs[: len(specs) // 2], specs[len(specs) // 2 :]]):
        table = await compare(context, context.address.at(tryout=plan.task.id), left, cases)
        for harness in left:
            # A technical failure may be the harness's doing, so it is a loss for all but the bare agent.
            played[harness.id] += [each for each in table[harness] if each.scored or not harness.is_bare]
        median = sorted(total(played[each.id]) for each in left)[len(left) // 2]
        left = [each for each in left if each.is_bare or total(played[each.id]) >= median]
    return [
        PastRecord(
            task=plan.task.id,
            opening=opening,
            harness=harness,
            wins=round(total(episodes), 2),
            episodes=len(episodes),
            cost=sum(each.cost for each in episodes),
        )
        for harness, episodes in played.items()
        if episodes
    ]
