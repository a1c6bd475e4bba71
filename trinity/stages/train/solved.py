"""The solved cases that a node's modules may search and fit."""

from trinity.adapters.builtin.cases import AnySpelling
from trinity.core.data import compact
from trinity.harness.examples import ExampleBank, SolvedCase
from trinity.ledger.records.episodes import Episode
from trinity.stages.train.state import NodeState

#: The most of a solved case's text that an example holds.
SOLVED_CHARS = 4000


def solved_cases(node: NodeState) -> ExampleBank:
    """The practice cases that have a reference answer or that any candidate has won, and generated cases."""
    if node.is_private:
        return ExampleBank(cases=())
    solved = {each.case: each for task in node.tasks for each in node.training.references[task.id]}
    for episode in (each.at_site(1) for _, each in node.episodes("practice")):
        if episode.case.id not in solved and (example := _as_example(episode)):
            solved[episode.case.id] = example
    return ExampleBank(cases=(*solved.values(), *generated_examples(node)))


def generated_examples(node: NodeState) -> list[SolvedCase]:
    return [example for world in reversed(node.worlds) for example in world.examples]


def _as_example(episode: Episode) -> SolvedCase | None:
    """A won episode shows a right answer. So does a lost one, if an own agent's only reply had to be the `answer`."""
    if not episode.steps:
        return None
    *before, answer = (step.decision.action for step in episode.steps)
    if not episode.won:
        is_returned = episode.shown and episode.last and isinstance(answer, str) and answer[:100] in episode.last.text
        wanted = AnySpelling(episode.case.instance).get("answer")
        # A list holds several answers that are accepted.
        if before or not is_returned or wanted in (None, "") or isinstance(wanted, list):
            return None
        answer = wanted if isinstance(wanted, str) else compact(wanted)
    text = episode.steps[0].observation.text[:SOLVED_CHARS]
    return SolvedCase(case=episode.case.id, text=text, answer=answer, before=tuple(before))
