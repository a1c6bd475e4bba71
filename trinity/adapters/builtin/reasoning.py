"""reasoning-gym: one question, one answer. Options: `dataset`, and any setting of that data set."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any

import reasoning_gym
from reasoning_gym.dataset import ProceduralDataset
from reasoning_gym.factory import DATASETS, create_curriculum, has_curriculum

from trinity.adapters.loading import docstring_summary
from trinity.core.driver import Axis, Driver, Observation, Receipt, Route, Session
from trinity.core.errors import BadInput
from trinity.sandbox.cells import LocalSandbox, SandboxedFunction, SandboxFault

#: Data sets whose every answer is a whole number. Their actions are integers; all others' are text.
INTEGER_ANSWERS = frozenset(
    {"basic_arithmetic", "chain_sum", "count_bits", "count_primes", "gcd", "lcm", "leg_counting"}
    | {"letter_counting", "number_sequence", "products", "simple_equations"}
)

_SCORER = """
import reasoning_gym

def run(inputs, carry):
    dataset = reasoning_gym.create_dataset(inputs["name"], **inputs["settings"])
    return float(dataset.score_answer(inputs["answer"], dataset[0])), None
"""


class ReasoningGym(Driver):
    shares_process = True

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        if options.get("dataset") not in DATASETS:
            raise BadInput('options.dataset must name a reasoning-gym data set, such as dataset = "chain_sum"')
        self._name: str = options["dataset"]
        known = {field.name for field in dataclasses.fields(DATASETS[self._name][1])} - {"seed", "size"}
        if unknown := sorted(options.keys() - known - {"dataset"}):
            raise BadInput(f"options.{unknown[0]} is not a setting of {self._name}; use {', '.join(sorted(known))}")
        self._sandboxed_scorer = SandboxedFunction(_SCORER, LocalSandbox(20, preload=["reasoning_gym"]))

    def fingerprint(self) -> str:
        return f"reasoning-gym {version('reasoning-gym')}, driver 1"

    def reset(self, world: dict[str, Any], instance: dict[str, Any] | None = None) -> Session:
        dataset = self._dataset(world, instance)
        entry = dataset[0]
        return Session(
            observation=Observation(text=entry["question"].strip()),
            action_schema={"type": "integer" if self._name in INTEGER_ANSWERS else "string"},
            state=(dataset, entry, _settings(world, instance)),
        )

    def initial_state(self, world: dict[str, Any], instance: dict[str, Any]) -> str:
        return self.reset(world, instance).observation.text

    def step(self, session: Session, action: Any) -> Receipt:
        dataset, entry, settings = session.state
        answer = action.strip() if isinstance(action, str) else str(int(action))
        # Some data sets' own scorers evaluate the answer as code. A number is harmless; a model's text is not.
        if isinstance(action, str) and type(dataset).score_answer is not ProceduralDataset.score_answer:
            score = self._score_in_sandbox(settings, answer)
        else:
            score = float(dataset.score_answer(answer, entry))
        won = score >= 1
        return Receipt(
            observation=Observation(text="Correct." if won else "Wrong."),
            done=True,
            success=won,
            score=score,
            feedback=None if won or entry["answer"] is None else f"The answer is {entry['answer']}.",
        )

    def design_contract(self, world: dict[str, Any]) -> list[Axis]:
        """The data set's own curriculum, up to one level beyond the task."""
        config, axes = self._dataset(world, None).config, []
        for field, attribute in self._attributes().items():
            own = getattr(config, field)
            levels = sorted({own, *attribute.levels})
            if len(levels := levels[: levels.index(own) + 2]) > 1:
                axes.append(Axis(name=field, levels=levels))
        return axes

    def materialize(self, world: dict[str, Any], design: dict[str, Any]) -> dict[str, Any]:
        config, built = self._dataset(world, None).config, {**world, **design}
        for field, attribute in self._attributes().items():
            lower = getattr(attribute, "lower_field_name", None)
            if lower and field in design and getattr(config, lower) > design[field]:
                built[lower] = design[field]
        return built

    def validate_design(self, world: dict[str, Any], design: dict[str, Any]) -> list[str]:
        try:
            self._dataset(self.materialize(world, design), None)
        except (AssertionError, ValueError) as error:
            return [str(error)]
        return []

    def creator_audit_plan(self, world: dict[str, Any], instance: dict[str, Any]) -> list[Route]:
        answer = self._dataset(world, instance)[0]["answer"]
        if answer is None:
            return []
        right, wrong = (int(answer), int(answer) + 1) if self._name in INTEGER_ANSWERS else (str(answer), "?")
        return [Route(kind="solution", actions=[right]), Route(kind="wrong", actions=[wrong])]

    def _dataset(self, world: dict[str, Any], instance: dict[str, Any] | None) -> Any:
        return reasoning_gym.create_dataset(self._name, **_settings(world, instance))

    def _attributes(self) -> dict[str, Any]:
        """The curriculum's attributes that grow with difficulty, by the setting that each one moves."""
        found = {}
        for attribute in create_curriculum(self._name).attributes.values() if has_curriculum(self._name) else ():
            field = getattr(attribute, "upper_field_name", None) or attribute.field_name
            levels = attribute.levels
            numbers = [*levels, getattr(DATASETS[self._name][1], field, None)]
            if all(type(level) in (int, float) for level in numbers) and levels == sorted(levels):
                found[field] = attribute
        return found

    def _score_in_sandbox(self, settings: dict[str, Any], answer: str) -> float:
        try:
            score = self._sandboxed_scorer({"name": self._name, "settings": settings, "answer": answer})
        except SandboxFault:
            return 0.0  # An answer that breaks its scorer is a wrong answer.
        return score if isinstance(score, float) else 0.0


def _settings(world: dict[str, Any], instance: dict[str, Any] | None) -> dict[str, Any]:
    own = {name: value for name, value in world.items() if name != "dataset"}
    return {**own, "size": 1, "seed": (instance or {"seed": 0})["seed"]}


def catalogue() -> Iterator[dict[str, Any]]:
    for name, (dataset, _) in DATASETS.items():
        if name != "composite":
            module = sys.modules[dataset.__module__]
            aliases = [dataset.__name__, dataset.__name__.removesuffix("Dataset"), module.__name__.rpartition(".")[2]]
            about = {"description": docstring_summary(module, dataset), "action_budget": 1}
            yield {"name": name, "aliases": aliases, "options": {"dataset": name}} | about
