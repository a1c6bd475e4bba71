"""A module's `fit`: it runs once, never sees the case in play, and has limits."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.support.harnesses import with_sandbox
from trinity import Harness, Observation
from trinity.harness.examples import ExampleBank, SolvedCase
from trinity.harness.module import Module
from trinity.harness.runner import ModuleFault, Runner, running
from trinity.runtime.dry_run import DryRun
from trinity.sandbox.lender import BorrowedCell, CellLender

BANK = ExampleBank(cases=[SolvedCase(case=f"c{n}", text=f"case {n}", answer=n) for n in range(16)])
ANSWERS = "[each['answer'] for each in examples]"


def fitting(result, output="inputs['fitted']", bank=BANK, name="fit", **parameters):
    source = (
        f"import os, numpy\ndef {name}(examples, parameters):\n    return {result}\n"
        f"def run(inputs, carry):\n    return {output}, None"
    )
    fields = {"source": source, "inputs": ["fitted"], "parameters": parameters}
    return Harness(modules=[Module(id="own", kind="inference", hook="act", description="", **fields)], examples=bank)


async def action_of(runner):
    await runner.begin_step(Observation(text="x"), {})
    await runner.run("decision")
    return runner.state.proposal


def actions(harness, cases, at_once=False):
    async def one(sandbox, case):
        async with running(harness, sandbox, case) as runner:
            return await action_of(runner)

    async def every(sandbox):
        plays = [one(sandbox, case) for case in cases]
        return await asyncio.gather(*plays) if at_once else [await each for each in plays]

    return with_sandbox(every)


def test_a_solved_case_gets_a_fit_without_itself_and_any_other_case_gets_all():
    *solved, new, deployed = actions(fitting(ANSWERS), [*(each.case for each in BANK.cases), "new", None])
    assert all(n not in seen and len(seen) > 8 for n, seen in enumerate(solved))
    assert len({*map(tuple, solved)}) == 5 and new == deployed == [*range(16)]


def test_episodes_at_once_and_later_ones_share_one_fit():
    harness = fitting("os.urandom(8).hex()")
    assert len({*actions(harness, "abc", at_once=True), *actions(harness, "d")}) == 1


def test_other_parameters_or_examples_are_fitted_anew_and_make_another_harness():
    result, fewer = "[parameters['k'], len(examples)]", ExampleBank(cases=BANK.cases[:3])
    harnesses = [fitting(result, k=1), fitting(result, k=2), fitting(result, bank=fewer, k=2)]
    assert [actions(each, [None])[0] for each in harnesses] == [[1, 16], [2, 16], [2, 3]]
    assert len({each.id for each in harnesses}) == 3


def test_an_array_larger_than_a_calls_output_arrives_whole():
    assert actions(fitting("numpy.arange(500_000)", "inputs['fitted'].sum()"), [None]) == [sum(range(500_000))]


@pytest.mark.parametrize(
    ("harness", "message"),
    [
        (fitting("1 / 0"), r"ZeroDivisionError.*\(line 3\), in its fit"),
        (fitting("1", name="train"), r"needs a function fit\(examples, parameters\)"),
        (fitting("lambda: 1"), "pickle"),
        (fitting("bytes(16_000_001)"), "may take 16 MB"),
    ],
)
def test_a_fit_that_fails_counts_against_its_module(harness, message):
    with pytest.raises(ModuleFault, match=message):
        actions(harness, [None])


def test_the_screen_notices_a_fit_that_varies():
    seen = SimpleNamespace(text="x", data=None, images=())
    step = SimpleNamespace(observation=seen, site=1, action_schema={}, decision=SimpleNamespace(action=1, problem=None))
    episodes = [SimpleNamespace(address="a", case=SimpleNamespace(id="c1"), steps=[step])]

    async def faults(sandbox):
        dry_run = DryRun(sandbox, SimpleNamespace(get=None), BANK)
        return [await dry_run.fault(fitting(each).modules[0], episodes) for each in (ANSWERS, "os.urandom(9).hex()")]

    steady, varying = with_sandbox(faults)
    assert steady is None and "says other things" in varying


def test_requests_that_hold_every_cell_do_not_starve_the_one_that_fits(monkeypatch):
    monkeypatch.setattr("trinity.sandbox.lender._MAX_CELLS", 1)
    harness = fitting("'served'")

    async def served(sandbox):
        async def request(cell):
            try:
                return await action_of(Runner(harness, cell))
            finally:
                cell.release()

        first, second = BorrowedCell(lender := CellLender(sandbox)), BorrowedCell(lender)
        await second.run("def run(inputs, carry):\n    return 1, None", {}, None)
        try:
            return await asyncio.wait_for(asyncio.gather(request(first), request(second)), 60)
        finally:
            await lender.aclose()

    assert with_sandbox(served) == ["served", "served"]
