"""A task's real cases, in the form in which the Creator writes new ones."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import JsonValue

from trinity.adapters.environment import Environment
from trinity.core.data import JsonObject, canonical, leaves
from trinity.core.driver import STRATUM, is_data_url
from trinity.core.text import column_name
from trinity.ledger.records.discovery import Pools
from trinity.stages.train.worlds.cases.likeness import Likeness

_MOST_PRACTICE, _MOST_UNASSIGNED = 200, 5000
_KINDS = {bool: "true or false", int: "a number", float: "a number", str: "a text", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class CaseForm:
    """What a case of the task looks like. It is learnt from practice cases alone, since the Creator reads it."""

    samples: Sequence[JsonObject]
    #: The keys by which the run splits its cases, which the Creator neither sees nor writes.
    bookkeeping: JsonObject

    @classmethod
    async def of(cls, environment: Environment, pools: Pools) -> "CaseForm":
        """Raises TechnicalFailure."""
        whole = [await environment.full_instance(case.instance) for case in pools.practice[:_MOST_PRACTICE]]
        split = environment.task.split
        hidden = {column_name(STRATUM), *([column_name(split)] if isinstance(split, str) else [])}
        bookkeeping = {key: value for key, value in whole[0].items() if column_name(key) in hidden}
        return cls([_without(each, bookkeeping) for each in whole], bookkeeping)

    @property
    def is_writable(self) -> bool:
        """False for instances that only name their cases, by a seed, a row or an id."""
        values = [[*leaves(each)] for each in self.samples]
        return any(len(own) > 2 or any(" " in str(each) or is_data_url(each) for each in own) for own in values)

    def misfit(self, case: JsonObject) -> str | None:
        """Say how a case's keys or their types differ from those of every practice case."""
        for key in self.samples[0]:
            if key not in case and all(key in each for each in self.samples):
                return f"it has no {key!r}"
        for key, value in case.items():
            if not (kinds := {_kind(each[key]) for each in self.samples if key in each}):
                return f"no real case has the key {key!r}"
            if kinds != {"null"} and _kind(value) not in kinds:
                return f"its {key!r} is {_kind(value)}, and must be {' or '.join(sorted(kinds))}"
        return None


async def held_out(environment: Environment, pools: Pools, form: CaseForm) -> list[Likeness]:
    """The gate and test cases, and those in no pool, which a larger test would draw. Raises TechnicalFailure."""
    listed = await environment.manifest(environment.task.options, _MOST_UNASSIGNED, 0)
    instances = {canonical(each): each for each in [*listed, *(case.instance for case in pools.gate + pools.test)]}
    practised = {canonical(case.instance) for case in pools.practice}
    return [
        Likeness.of(_without(await environment.full_instance(instance), form.bookkeeping))
        for key, instance in instances.items()
        if key not in practised
    ]


def _without(case: JsonObject, keys: JsonObject) -> JsonObject:
    return {key: value for key, value in case.items() if key not in keys}


def _kind(value: JsonValue) -> str:
    return _KINDS.get(type(value), "null")
