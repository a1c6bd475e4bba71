"""What a proposer is given, and what it returns.

To add a proposer, write an async function of the type `Proposer` in a new file here, and choose it in
`stages/pipeline/protocols.py`. It has to give the same answer on a resume, so it either asks models through
`context.authors.ask` or records its answer with `context.journal.once`. `own.py` is the shortest example.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from trinity.config.task import Task
from trinity.core.model import Address
from trinity.core.text import clip
from trinity.harness.examples import ExampleBank
from trinity.harness.module import Harness, Module, changed_parts, harness_of, parts_of
from trinity.harness.prompt_changes import PromptChange
from trinity.harness.templates import VARIABLE, Template
from trinity.ledger.records.episodes import Analysis, Episode, Node, Quote
from trinity.runtime.context import Context
from trinity.stages.train.archive import TrainingCandidate
from trinity.stages.train.own_trials import OwnTrials
from trinity.stages.train.screening import Screen

#: How many lost and won practice episodes a refinement starts from.
LOSSES_SHOWN, WINS_SHOWN = 4, 2


@dataclass(frozen=True)
class ProposalRequest:
    """All that a proposer may know. Of gate cases it holds only what `result_of` says."""

    node: Node
    tasks: Sequence[Task]
    #: The number of the call site to change. Every harness here holds only that site's parts; episodes are whole.
    site: int
    #: By task, the site's own system prompt. None stands for the default one.
    prompts: Mapping[str, str | None]
    analysis: Analysis
    #: The best candidate so far, and all candidates that a change may be made from.
    leader: TrainingCandidate
    bases: Sequence[TrainingCandidate]
    #: The earlier candidates, rejected ones included, and a sentence on how one that passed the screen did.
    history: Sequence[TrainingCandidate]
    result_of: Callable[[TrainingCandidate], str]
    #: The episodes to start from, the losses first. They are few, but for a draft, which gets all of the leader's.
    fresh: Sequence[Episode]
    #: Every episode that may be read, with the candidate that played it.
    episodes: Sequence[tuple[TrainingCandidate, Episode]]
    #: A candidate's last episode on each practice and world case, whether it played that or has it from its parent.
    episodes_of: Callable[[TrainingCandidate], list[Episode]]
    #: The solved cases that modules may search.
    examples: ExampleBank
    #: The checks that the change will have to pass. A proposer may run them on its drafts.
    screen: Screen
    #: Lets a proposer see what its change does to recorded episodes, within a small allowance of paid ones.
    trials: OwnTrials
    #: What each world of these tasks is meant to try.
    worlds: Sequence[str] = ()
    #: Which of the opening's independent drafts of a whole harness this is, from 1. With 0 it is a refinement.
    draft: int = 0
    #: The points that the proposal has to gain to be worth its cost. 0 is no price.
    price: float = 0
    #: The reasons that the proposer has given for ending the search.
    stopped: list[str] = field(default_factory=list)
    #: The ids of the cases that the proposer has read. Its candidate is not judged on them.
    shown: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        played = [*self.fresh, *(episode for _, episode in self.episodes)]
        assert all(episode.pool in ("practice", "world") for episode in played), "only practice may be shown"

    def show(self, episodes: Iterable[Episode]) -> None:
        """A proposer must call this for every episode that it reads."""
        self.shown.update(episode.case.id for episode in episodes)

    def stop(self, reason: str) -> None:
        """Say that no further change is worth its price."""
        self.stopped.append(f"the author saw nothing more worth trying{f': {clip(reason, 200)}' if reason else ''}")

    def in_place(self, proposal: str) -> PromptChange | None:
        """Return a proposed system prompt as edits of the agent's template, or None if nothing in that varies."""
        template = Template(text=self.prompts[self.tasks[0].id] or "")
        if not (self.tasks[0].has_own_agent and VARIABLE.search(template.text)):
            return None
        seen = (step.system for _, each in self.episodes for step in each.at_site(self.site).steps if step.system)
        return PromptChange(template, template.without_values(proposal, seen))

    @property
    def nodes_by_capability(self) -> dict[str, str]:
        """Each capability that any of these tasks lacks, with the first node for it on their paths."""
        nodes = (each for each in reversed(self.analysis.nodes) if {*each.tasks} & {*self.node.tasks})
        return {each.capability: each.id for each in nodes if each.capability}

    def with_module(self, harness: Harness, module: Module, capability: str = "") -> Harness:
        """Add a module, under the node of the capability that it serves or else under this one.

        If it replaces a module of another node, it is a fork of that one.
        """
        own: dict[str, object] = {"node": (home := self.nodes_by_capability.get(capability, self.node.id))}
        if earlier := harness.find(module.id):
            own["version"] = earlier.version + 1
            own["forked_from"] = earlier.forked_from if earlier.node == home else earlier.id
        return harness.with_module(module.model_copy(update=own))

    def with_examples(self, old: Harness, new: Harness) -> Harness:
        """Give `new` the latest examples if a module that reads them has changed, and else the examples of `old`."""
        changed = (new.find(name) for name in changed_parts(old, new))
        is_renewed = any(module and module.reads_examples for module in changed)
        return harness_of(parts_of(new), self.examples if is_renewed else old.examples)


@dataclass(frozen=True)
class ProposedChange:
    #: One of the request's `bases`, and the harness that the change makes of it.
    base: TrainingCandidate
    harness: Harness
    #: With "", the change is described by the parts that it touches.
    summary: str = ""
    #: The steps that show the need for it.
    evidence: tuple[Quote, ...] = ()


#: The address is for the proposer's calls and records. It returns None if it has nothing to propose.
Proposer = Callable[[Context, Address, ProposalRequest], Awaitable[ProposedChange | None]]
