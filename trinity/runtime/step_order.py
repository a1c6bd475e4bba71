"""The order of an agent's steps. That of concurrent calls depends on timing, so it is recorded like a reply."""

from trinity.core.data import digest
from trinity.ledger.records.episodes import Episode, Step
from trinity.runtime.journal import Address, Journal


def with_settled_steps(journal: Journal, episode: Episode) -> Episode:
    """Put the steps in their recorded order, and keep a schema or a system prompt only where it changes."""
    address, steps = Address(episode.address), [each.model_copy(update={"feedback": None}) for each in episode.steps]
    if len(steps) > 1:
        named = [(digest(step.as_json())[:12], step) for step in steps]
        order = (journal.find("step-order", address) or {"steps": []})["steps"]
        if sorted(order) == sorted(name for name, _ in named):
            steps = [*map(dict(named).__getitem__, order)]
        else:
            journal.record_soon("step-order", address, {"steps": [name for name, _ in named]})
    steps = [_changes(step, before) for step, before in zip(steps, [None, *steps], strict=False)]
    steps[-1:] = [step.model_copy(update={"feedback": episode.steps[-1].feedback}) for step in steps[-1:]]
    return episode.model_copy(update={"steps": tuple(steps)})


def _changes(step: Step, before: Step | None) -> Step:
    same = [name for name in ("action_schema", "system") if before and getattr(before, name) == getattr(step, name)]
    return step.model_copy(update=dict.fromkeys(same))
