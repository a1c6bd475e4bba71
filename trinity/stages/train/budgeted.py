"""The train stage of the `search` protocol: the nodes share a budget of episodes, and one table of results."""

from collections.abc import Iterator, Sequence
from functools import partial

from trinity.config.project import Project
from trinity.harness.export import Export, baseline_of
from trinity.harness.module import Harness
from trinity.harness.router import PastRecord, Routing, named_candidates
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.episodes import Analysis, Exploration
from trinity.ledger.records.training import Delivery, SearchSummary, Training, WorldAccount
from trinity.runtime.context import Context
from trinity.stages.discover.splits import Quotas
from trinity.stages.train.archive import Archive
from trinity.stages.train.legs import legs
from trinity.stages.train.proposers.author import read_and_write
from trinity.stages.train.proposers.dossier import Suggest
from trinity.stages.train.proposers.own import ask_own_proposer
from trinity.stages.train.proposers.picker import pick_starter
from trinity.stages.train.search.practice import reference_answers
from trinity.stages.train.search.rounds import NodeSearch, SearchState
from trinity.stages.train.worlds.builder import WorldBuilder


def quotas(project: Project) -> Quotas:
    practice = project.exploration.episodes
    return Quotas(practice=max(practice, 100), answered_practice=max(practice, 5000), gate=200, least_gate=0)


async def search(context: Context, handoff: Handoff, exploration: Exploration, analysis: Analysis) -> Training:
    project = context.project
    references = {
        task.id: await reference_answers(context, task, handoff.pools[task.id]) for task in project.cohort("train")
    }
    worlds = WorldBuilder(context, handoff, exploration, analysis, archive := Archive(), references)
    state = SearchState(context, handoff, exploration, analysis, _proposer(context), worlds, references, archive)
    state.archive.enter(state.archive.bare, exploration.episodes)
    by_node = _searches(state)
    searches = [*dict.fromkeys(by_node.values())]
    exported = (
        [each.harness for each in Export.model_validate(given).routing.candidates]
        if (given := project.given.export)
        else []
    )
    if context.finish:
        context.calls.close()
        context.watchdog.awake = False

    for leg in legs(context, state.archive):
        with leg.running():
            context.progress.begin("train", max(await leg.allowance() - state.archive.episodes, 0))
            for place, each in enumerate(searches):
                share = len(each.node.tasks) / sum(len(later.node.tasks) for later in searches[place:])
                await context.tracker.task(f"search {each.node.id}", partial(each.run, leg, share, exported))
    if finished_early := leg.end.stopped_at is not None:
        await context.warn(leg.address, "Training was ended by --finish; the test covers the best harness until then.")

    ends = {task: by_node[node.id] for node in analysis.nodes for task in node.ending}
    made = {case.id for attempt in worlds.attempts for case in attempt.cases}
    made |= {spec.case.id for world in archive.worlds for spec in world.cases}
    accounts = tuple(_outcome(each, archive, by_node[each.node], [*ends.values()]) for each in worlds.accounts)
    return Training(
        harnesses={node: each.delivered().harness for node, each in by_node.items()},
        changes=(),
        routing=_routing(state, ends),
        world_cases=tuple(sorted(made)),
        finished_early=finished_early,
        worlds=tuple(attempt.program for attempt in worlds.attempts if attempt.program and not attempt.problem),
        skills=worlds.memory.skills,
        rules=worlds.memory.rules,
        search=SearchSummary(episodes=state.archive.episodes, deliveries=tuple(_deliveries(ends)), worlds=accounts),
    )


def _proposer(context: Context) -> Suggest:
    project = context.project
    return ask_own_proposer if project.training.proposer else read_and_write if project.author_codes else pick_starter


def _searches(state: SearchState) -> dict[str, NodeSearch]:
    """Map each node that has tasks to its search, parents first. A node with its parent's tasks shares its search."""
    found: dict[str, NodeSearch] = {}
    for node in (node for node in state.analysis.nodes if node.tasks):
        parent = found.get(node.parent or "")
        found[node.id] = parent if parent and parent.node.tasks == node.tasks else NodeSearch(state, node, parent)
    return found


def _routing(state: SearchState, ends: dict[str, NodeSearch]) -> Routing:
    """Give each training task its node's harness, and tell the router what the table says of every candidate."""
    delivered = {task: _harness_for(state.context.project, task, each) for task, each in ends.items()}
    offered = {harness.id: harness for harness in [Harness(), *delivered.values()]}
    records = []
    for task, each in ends.items():
        opening = next(
            (episode.steps[0].observation.text for episode in state.exploration.of(task) if episode.steps), ""
        )
        for candidate in (candidate for candidate in each.standings.candidates if candidate.harness.id in offered):
            if episodes := each.standings.episodes(candidate, task):
                wins = round(episodes * each.standings.ranking.level(candidate.number, task), 1)
                cost = sum(
                    entry.cost
                    for entry in state.archive.entries
                    if entry.candidate is candidate and entry.task == task and entry.world is None
                )
                records.append(
                    PastRecord(
                        task=task,
                        opening=opening,
                        harness=candidate.harness.id,
                        wins=wins,
                        episodes=episodes,
                        cost=cost,
                    )
                )
    chosen = {task: harness.id for task, harness in delivered.items()}
    return Routing(candidates=named_candidates([*offered.values()]), records=tuple(records), settled=chosen)


def _harness_for(project: Project, task: str, search: NodeSearch) -> Harness:
    """What the search delivers. A task keeps the harness that it has today, if that never raced and nothing won."""
    found, today = search.delivered_to(task).harness, baseline_of(project, task).without_skill()
    raced = any(each.harness.id == today.id for each in search.standings.candidates)
    return today if found.is_bare and not raced else found


def _deliveries(ends: dict[str, NodeSearch]) -> Iterator[Delivery]:
    chosen = {task: (each, each.delivered_to(task)) for task, each in ends.items()}
    for each, best in dict.fromkeys(chosen.values()):
        tasks = tuple(task for task in ends if chosen[task] == (each, best))
        gain = each.standings.ranking.lead(best.number, 0).mean
        yield Delivery(
            node=each.node.id,
            tasks=tasks,
            candidate=best.number,
            harness=best.harness.label,
            gain=gain,
            ending=each.ending,
        )


def _outcome(account: WorldAccount, archive: Archive, home: NodeSearch, ends: Sequence[NodeSearch]) -> WorldAccount:
    """Add to a world's account what came of it."""
    if (world := next((each for each in archive.worlds if each.number == account.number), None)) is None:
        return account
    cases, delivered = {spec.case.id for spec in world.cases}, [each.delivered() for each in ends]
    readers = [each.number for each in archive.candidates if each.origin == "proposal" and each.read & cases]
    examples = {case.case for each in delivered if each.harness.examples for case in each.harness.examples.cases}
    home.standings.update()
    return account.model_copy(
        update={
            "agreement": home.standings.agreement[world],
            "trust": home.standings.trust(world),
            "read_for": tuple(readers),
            "delivered": tuple(number for number in readers if any(number in each.changes for each in delivered)),
            "examples": len(examples & cases),
        }
    )
