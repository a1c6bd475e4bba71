"""The proposer for an author that writes no code: it picks a starter module, with its parameters."""

import itertools
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from trinity.config.project import Project
from trinity.core.data import compact
from trinity.core.model import Address
from trinity.core.prompts import render
from trinity.core.text import clip
from trinity.harness.module import Harness, Module
from trinity.harness.starters import Starter, starters
from trinity.ledger.records.episodes import Episode
from trinity.models.structured import AuthorReply, chosen, sized
from trinity.runtime.context import Context
from trinity.runtime.dry_run import DryRun
from trinity.stages.evidence import Evidence, failures
from trinity.stages.train.archive import TrainingCandidate
from trinity.stages.train.proposers import ProposalRequest, ProposedChange

MOST_QUOTES = 12
#: Starters are run over at most this many lost episodes.
_LOSSES_TRIED = 20


class StarterOption(NamedTuple):
    """A starter with one setting of its parameters."""

    name: str
    module: Module
    #: The share of the lost steps at which it says something, and one thing that it says. Unknown if it asks the model.
    reach: float = 0
    sample: str = ""


class StarterPick(AuthorReply):
    module: Annotated[str, chosen("modules")]
    steps: Annotated[list[Annotated[str, chosen("steps")]], sized(1, "quotes")]


async def pick_starter(
    context: Context, address: Address, request: ProposalRequest, *, one_module: bool = False
) -> ProposedChange | None:
    """Have the author add to the leader one of the starters that would have said something in its losses."""
    project, leader = context.project, request.leader
    played = [*request.fresh, *(episode for by, episode in request.episodes if by is leader)]
    lost = [*{each.address: each for each in failures(played)}.values()][:_LOSSES_TRIED]
    offered = usable_starters(project, one_module=one_module)
    options = await untried_starters(offered, request.screen.dry_run, leader.harness, lost, request.history)
    if not (by_name := {option.name: option for option in _worth_offering(options, request.history)}):
        return None

    request.show(request.fresh)
    evidence = Evidence(request.fresh, project.authoring.evidence_chars)
    samples = [(option, clip(option.sample, project.authoring.text_chars)) for option in by_name.values()]
    prompt = render(__package__, "pick", evidence=evidence.text, options=samples)
    wanted = StarterPick.within(modules=by_name, steps=evidence.quotes, quotes=min(MOST_QUOTES, len(evidence.quotes)))
    if (pick := await context.authors.ask(address, "author", prompt, wanted, purpose="pick a module")) is None:
        return None
    harness = request.with_module(leader.harness, by_name[pick.module].module)
    return ProposedChange(leader, harness, f"add {pick.module}", evidence.resolve(pick.steps))


def usable_starters(project: Project, *, one_module: bool) -> list[Starter]:
    """The protocols that change one module at a time keep no examples, and put no price on a module's calls."""
    return [each for each in starters() if project.training.starters and not (one_module and each.module.calls_host)]


async def untried_starters(
    offered: Sequence[Starter],
    dry_run: DryRun,
    harness: Harness,
    lost: Sequence[Episode],
    tried: Sequence[TrainingCandidate],
) -> list[StarterOption]:
    """The settings of starters that would say something new in the lost episodes, the widest reach first."""
    options = []
    for starter in offered:
        heard = {await dry_run.remarks(harness.find(starter.module.id), lost)}
        for name, module in _settings_of(starter):
            if module.asks:
                # Only a real reply shows what it would say. One that repairs invalid replies needs some to exist.
                if "problem" not in module.inputs or any(episode.problem for episode in lost):
                    options.append(StarterOption(name, module))
                continue
            remarks = await dry_run.remarks(module, lost)
            if not (said := [text for text in remarks if text]):
                break  # Parameters change what a starter says, and not whether it has anything to say.
            if remarks not in heard:
                heard.add(remarks)
                options.append(StarterOption(name, module, len(said) / len(remarks), said[0]))
    known = {module.behaviour for each in tried for module in each.harness.modules}
    return sorted((each for each in options if each.module.behaviour not in known), key=lambda each: -each.reach)


def _worth_offering(options: Sequence[StarterOption], tried: Sequence[TrainingCandidate]) -> list[StarterOption]:
    """Order and thin out the options for a small author, which picks almost blindly and leans to the first."""
    used = {module.id for each in tried for module in each.harness.modules}
    # Other settings of a starter, and starters that cost further calls, wait until every free one has been tried.
    untried = [each for each in options if not each.module.asks and each.module.id not in used]
    return untried or sorted(options, key=lambda each: (each.module.asks, each.module.id in used))


def _settings_of(starter: Starter) -> list[tuple[str, Module]]:
    """Each combination of the starter's parameters, named by those that differ from the defaults."""
    module, found = starter.module, []
    for values in itertools.product(*starter.choices.values()):
        parameters = dict(zip(starter.choices, values, strict=True))
        changed = [f"{key}={compact(value)}" for key, value in parameters.items() if value != module.parameters[key]]
        name = f"{module.id}({', '.join(changed)})" if changed else module.id
        found.append((name, module.model_copy(update={"parameters": parameters})))
    return found
