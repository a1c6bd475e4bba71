"""Trying what the author wrote for a task: converting its data, storing the cases by hash, and running the check."""

import asyncio
import contextlib
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, JsonValue, StringConstraints, ValidationError

from trinity.adapters.builtin.items import open_image
from trinity.adapters.builtin.scorers import folded, read_number
from trinity.adapters.environment import CatalogueTask, Environment, Environments
from trinity.adapters.proof import prove_task
from trinity.config.task import Task
from trinity.core.data import JsonObject, Record, compact, digest, legible, parse_json
from trinity.core.driver import data_url, image_in, is_data_url
from trinity.core.errors import TechnicalFailure
from trinity.core.files import write_atomically
from trinity.core.model import Address
from trinity.core.secrets import without_keys
from trinity.core.text import clip, explain
from trinity.ledger.records.discovery import Specification, WrittenCode
from trinity.runtime.context import Context
from trinity.sandbox.cells import LocalSandbox, SandboxFault
from trinity.stages.discover.data_files import DataFiles, DataListing
from trinity.stages.discover.documents.reader import Unreadable
from trinity.stages.discover.sources import Sources

_GUEST = files(__package__).joinpath("converter_guest.py").read_text()
#: Every case is scored once here, so there are fewer where the scorer runs in the sandbox.
_LEAST_CASES, _MOST_CASES, _MOST_SLOW_CASES = 20, 2000, 500
_MOST_BYTES, _EXAMPLE_CHARS, _MOST_UNUSABLE = 64_000_000, 1500, 0.2
_FilledText = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=500_000)]


class ConvertedCase(Record):
    """What a converter returns for a row, and where that came from. It becomes one line of the stored file."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    question: _FilledText
    answer: JsonValue
    choices: tuple[_FilledText, ...] = ()
    images: tuple[str, ...] = ()
    solution: str | None = None
    #: A hash of the source's row. It is the case's group, so no task trains on a row that another is tested on.
    origin: str = ""


def offer_of(task_id: str, written: WrittenCode, description: str = "") -> CatalogueTask:
    """Return the driver and options that run what the author wrote."""
    entry = partial(CatalogueTask, name=task_id, description=clip(description, 1000), action_budget=written.steps)
    if "driver" in written.code:
        return entry(driver="written", options={"source": written.code["driver"], "part": written.part})
    scorer: JsonObject = {"scorer_source": written.code["scorer"]} if "scorer" in written.code else {}
    return entry(driver="dataset", options={"path": written.path} | written.options | scorer)


def _task_of(task_id: str, written: WrittenCode, **options: str) -> Task:
    offer = offer_of(task_id, written)
    return Task(id=task_id, driver=offer.driver, options=offer.options | options, action_budget=offer.action_budget)


async def check_written(environments: Environments, task_id: str, written: WrittenCode, **options: str) -> WrittenCode:
    """Return `written` with what the check proves or finds. `options` replace its own."""
    proof = await prove_task(environments, _task_of(task_id, written, **options))
    problem = proof.problem or (None if proof.proven else 'no reply was seen to win. Give each case a "solution".')
    found = {"proof": None if problem else proof.summary, "problem": problem}
    return written.model_copy(update=found | {"lacks_package": bool(proof.missing) and "driver" in written.code})


def restore_data(tasks: Iterable[Specification], artifact: Callable[[str], bytes], folder: Path) -> None:
    """Write the tasks' converted cases from the ledger into a project's folder, unless they are there."""
    for written in (task.written for task in tasks):
        if written and written.data and not (folder / written.path).exists():
            write_atomically(folder / written.path, artifact(written.data))


class Trials:
    def __init__(self, context: Context, sources: Sources, data: DataFiles) -> None:
        self._context, self._sources, self._data = context, sources, data
        #: A trial may hold hundreds of megabytes.
        self._turn = asyncio.Lock()

    async def of(
        self, address: Address, task_id: str, written: WrittenCode, places: Sequence[str], listing: DataListing
    ) -> WrittenCode:
        """Return `written` with the result of its trial, which is recorded."""

        async def trial() -> WrittenCode:
            # In workers of its own, so that the run's workers do not keep every attempt in memory.
            async with contextlib.aclosing(self._context.environments.twin()) as environments:
                if "driver" in written.code:
                    return await check_written(environments, task_id, written)
                with tempfile.TemporaryDirectory(prefix="trinity-trial-") as scratch:
                    try:
                        return await self._try_data(environments, task_id, written, places, listing, Path(scratch))
                    except (Unreadable, SandboxFault, TechnicalFailure, ValueError) as error:
                        subject = {Unreadable: "a data file ", SandboxFault: "the converter "}.get(type(error), "")
                        return written.model_copy(update={"problem": f"{subject}{error}".replace(f"{scratch}/", "")})

        address = address.at(task=task_id, trial=digest([written.as_json(), [*places]])[:12])
        async with self._turn:
            return await self._sources.once("trial", address, WrittenCode, trial)

    async def _try_data(
        self,
        environments: Environments,
        task_id: str,
        written: WrittenCode,
        places: Sequence[str],
        listing: DataListing,
        scratch: Path,
    ) -> WrittenCode:
        """Convert the rows, leave out the cases that cannot be won, check the rest, and store them."""
        read = {place: await self._data.unseen_rows(place, listing) for place in places}
        converted = await self._convert(written, [[*rows.items()] for _, rows in read.values()])
        faults = Counter(map(str, converted["errors"]))
        cases = _require_enough(await self._valid_cases(written, converted["cases"], places[0], faults), faults)

        layout: JsonObject = {"choices": "choices" if cases[0].choices else [], "answer_as": "text"}
        layout |= {"images": "images"} if any(case.images for case in cases) else {}
        written = written.model_copy(update={"options": written.options | layout})
        environment = environments.of(_task_of(task_id, written, path=_save(cases, scratch / "all.jsonl")))
        winnable = [case for row, case in enumerate(cases, 1) if await _can_be_won(environment, row, case.solution)]
        faults["the case's own answer or solution loses"] += len(cases) - len(winnable)
        example, *cases = _require_enough(winnable, faults)

        written = await check_written(
            environments, task_id, written, path=_save(cases, file := scratch / "cases.jsonl")
        )
        if written.problem:
            raise ValueError(written.problem)
        shown = example.model_dump(exclude_defaults=True, exclude={"origin"}) | {"images": len(example.images)}
        found = {"files": {place: name for place, (name, _) in read.items()}, "left_out": faults.total()}
        found |= {"data": self._context.journal.artifacts.put(file.read_bytes()), "cases": len(cases)}
        return written.model_copy(update=found | {"example": clip(legible(shown), _EXAMPLE_CHARS)})

    async def _convert(self, written: WrittenCode, rows: list[Any]) -> dict[str, list[Any]]:
        most = _MOST_CASES if written.options.get("scorer") in ("exact", "number") else _MOST_SLOW_CASES
        inputs: JsonObject = {"source": written.code["converter"], "files": rows, "part": written.part, "most": most}
        sandbox, text = LocalSandbox(self._context.project.limits.driver_seconds), ""
        try:
            async with sandbox.cell() as cell:
                piece, start = await cell.run(_GUEST, inputs, 0)
                while piece and len(text := text + str(piece)) < _MOST_BYTES:
                    piece, start = await cell.run(_GUEST, {}, start)
        finally:
            await sandbox.close()
        return dict(parse_json(text))

    async def _valid_cases(
        self, written: WrittenCode, made: list[Any], place: str, faults: Counter[str]
    ) -> list[ConvertedCase]:
        """Return the distinct, well-formed cases with their images inside them. The others are counted in `faults`."""
        cases, size = dict[str, list[ConvertedCase]](), 0
        for origin, each in made:
            try:
                case = _well_formed(ConvertedCase.model_validate(each), written.options.get("scorer"))
                images = [await self._image(name, place) for name in case.images]
                case = case.model_copy(update={"images": tuple(images), "origin": origin})
            except ValueError as error:
                faults[explain(error) if isinstance(error, ValidationError) else str(error)] += 1
                continue
            cases.setdefault(digest([folded(case.question), case.choices, case.images]), []).append(case)
            if (size := size + sum(map(len, [case.question, *case.images]))) > _MOST_BYTES:
                break
        agreed = [first for first, *others in cases.values() if all(each.answer == first.answer for each in others)]
        faults["the same question has different answers"] += len(cases) - len(agreed)
        return agreed

    async def _image(self, name: str, place: str) -> str:
        try:
            open_image(image := image_in(name) if is_data_url(name) else await self._data.image(name, place))
            return data_url(image)
        except (Unreadable, OSError) as problem:
            raise ValueError(f"its image {problem if isinstance(problem, Unreadable) else 'is damaged'}") from None


def _well_formed(case: ConvertedCase, scorer: JsonValue) -> ConvertedCase:
    """Raises ValueError for a case that would make the `dataset` driver refuse the whole file."""
    if scorer is None:  # A written scorer takes any answer.
        return case
    given = case.answer if isinstance(case.answer, list) else [case.answer]
    answers = [str(each).strip() for each in given if isinstance(each, str | int | float) and str(each).strip()]
    if not answers or (case.choices and not {*answers} < {*case.choices}):
        raise ValueError("its answer must be text, and with choices the text of one of them")
    if scorer == "number":
        answers = [f"{read_number(each, '.'):f}" for each in answers]
    return case.model_copy(update={"answer": "\n".join(answers) if scorer == "tests" else answers})


def _require_enough(cases: list[ConvertedCase], faults: Counter[str]) -> list[ConvertedCase]:
    if len(cases) < _LEAST_CASES or faults.total() > _MOST_UNUSABLE * (len(cases) + faults.total()):
        reasons = "".join(f"; {count} times: {fault}" for fault, count in (+faults).most_common(3))
        raise ValueError(f"the converter gave only {len(cases)} usable cases{reasons}")
    return cases


def _save(cases: Sequence[ConvertedCase], file: Path) -> str:
    lines = (f"{compact(case.model_dump(exclude_defaults=True))}\n" for case in cases)
    file.write_bytes(without_keys("".join(lines).encode()))
    return str(file)


async def _can_be_won(environment: Environment, row: int, solution: str | None) -> bool:
    """Whether a case's right reply wins it. One whose right reply is unknown gets the benefit of the doubt."""
    reference = await environment.reference_answer({"row": row})
    if (reply := solution if reference is None else reference) is None:
        return True
    async with environment.session(environment.task.options, {"row": row}) as session:
        return (await session.step(reply)).success
