"""Counting looks at the test cases. A test that is repeated after any change is a further look, and proves less."""

import contextlib
from functools import partial

from trinity.core.notices import Detail
from trinity.harness.export import Export
from trinity.ledger.records.results import SealedTestUse, training_of
from trinity.runtime.context import Context

#: It lies in the project's folder, since separate runs know nothing of each other.
FILE_NAME = "test-looks.jsonl"
_FRESH_CASES = "Only a test on fresh cases settles it."


async def record_test_use(context: Context, test_use: SealedTestUse) -> int:
    """Return which look at these cases it is, from 1."""
    if context.journal.replaying:
        return int((context.journal.find("look", context.address) or {}).get("looks", 1))
    test_use = await context.journal.once("look", context.address, SealedTestUse, partial(_compare, context, test_use))
    if test_use.retrained:
        corrected = f", so the interval and the verdict allow for {test_use.looks}" * (test_use.looks > 1)
        await context.warn(
            context.address.at(pool="test"),
            f"{test_use.retrained} of the {len(test_use.cases)} test cases were looked at before, with other training, "
            "skills, plans, prompts, models or numbers of cases. A gain that is picked from several looks is "
            f"overstated{corrected}. ",
            Detail("folder", "Change `seed` for a fresh test.", otherwise=_FRESH_CASES),
        )
    elif test_use.repeated:
        await context.warn(
            context.address.at(pool="test"),
            f"{test_use.repeated} of the {len(test_use.cases)} cases were tested before. ",
            Detail("folder", "Change `seed` for new ones.", otherwise=_FRESH_CASES),
        )
    return test_use.looks


async def _earlier_uses(context: Context, test_use: SealedTestUse) -> list[SealedTestUse]:
    """Read the uses that the project's file and its export know of, and add this one to the file."""
    file, earlier = context.environments.folder / FILE_NAME, []
    if given := context.project.given.export:
        export = Export.model_validate(given)
        earlier.append(SealedTestUse(training=training_of(export.routing), cases=export.tested_on))
    try:
        with file.open("a+", encoding="utf-8", errors="replace") as log:
            log.seek(0)
            for line in (lines := log.readlines()):
                with contextlib.suppress(ValueError):  # A line that a kill cut short.
                    earlier.append(SealedTestUse.model_validate_json(line))
            if (entry := test_use.model_dump_json(exclude={"repeated", "retrained"}) + "\n") not in lines:
                log.write(entry if not lines or lines[-1].endswith("\n") else f"\n{entry}")
    except OSError as error:
        unwritten = f"{FILE_NAME} cannot be written in the project's folder"
        await context.warn(
            context.address.at(file=FILE_NAME),
            Detail("folder", unwritten, otherwise="The record of used test cases could not be kept"),
            f" ({error.strerror}), so a second look would go unnoticed.",
        )
    return earlier


async def _compare(context: Context, test_use: SealedTestUse) -> SealedTestUse:
    """Fill in how many of the cases were used before, and in how many different tests."""
    earlier = await _earlier_uses(context, test_use)
    # An evaluation is meant for new cases, so there even an identical test gets a warning.
    seen = {case for each in earlier if each.setup is None or context.address == "evaluate" for case in each.cases}
    otherwise = {case for each in earlier if each.differs_from(test_use) for case in each.cases}
    cases = {*test_use.cases}
    others = {
        (each.training, each.setup)
        for each in earlier
        if each.differs_from(test_use) and 2 * len(cases & {*each.cases}) >= min(len(cases), len(each.cases)) > 0
    }
    # An export's own test stands in the file too, where it has its set-up.
    others -= {(training, None) for training, setup in others if setup is not None}
    counts = {"repeated": len(seen & cases), "retrained": len(otherwise & cases), "looks": 1 + len(others)}
    return test_use.model_copy(update=counts)
