"""The Creator writes a set of cases, and mends it until it passes its audits."""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Annotated

from trinity.core.data import JsonObject, Record, legible
from trinity.core.model import Address
from trinity.core.prompts import render
from trinity.core.text import clip, explain
from trinity.harness.examples import SolvedCase
from trinity.harness.patches import parts_of, text_of_part
from trinity.ledger.records.training import AuditedCase, CaseBatch, without_images
from trinity.models.structured import AuthorReply, sized
from trinity.runtime.context import Context
from trinity.sandbox.cells import Sandbox, SandboxFault
from trinity.stages.analyse import CHARS_PER_TOKEN
from trinity.stages.evidence import Evidence
from trinity.stages.train.worlds import case_audits as audits
from trinity.stages.train.worlds.case_audits import UNTOLD, CaseAuditor, WrittenCase, coverage_problem
from trinity.stages.train.worlds.real_cases import CaseForm, Likeness
from trinity.stages.train.worlds.request import NoWorld, WorldRequest
from trinity.stages.train.worlds.solving import BlindSolver

MOST_VERSIONS, FEWEST_ASKED, MOST_ASKED = 2, 16, 240
_IMAGE_CHARS, _REFUSALS_SHOWN, _SHOWN_CHARS, _IDEA_CHARS = 3000, 12, 600, 600


class CaseProgram(AuthorReply):
    name: Annotated[str, sized(0, 40)]
    idea: Annotated[str, sized(0, _IDEA_CHARS)]
    source: Annotated[str, sized(0, "code_chars")]


@dataclass
class CaseCreator:
    context: Context
    address: Address
    request: WorldRequest
    form: CaseForm
    #: Solved practice cases.
    solved: Sequence[SolvedCase]
    sealed: Set[str]
    held_out: Sequence[Likeness]
    practice: Set[str]
    #: Of the task's earlier worlds.
    earlier: Sequence[CaseBatch]
    batches: list[CaseBatch] = field(default_factory=list)

    @property
    def cases(self) -> list[AuditedCase]:
        return [case for batch in self.batches for case in batch.cases]

    def affordable(self) -> int:
        """How many cases the reviewer can solve within the limit on reading."""
        episodes = [each for each in self.request.episodes if each.steps]
        size = fmean(len(legible(without_images(each))) for each in self.form.samples)
        if episodes:
            # An agent that loses often ends early.
            won = [len(each.steps) for each in episodes if each.won]
            steps = fmean(won) if won else max(len(episodes[0].steps), min(self.request.task.action_budget, 3))
            size += _IMAGE_CHARS * len(episodes[0].steps[0].observation.images)
            size *= steps * (steps + 1) / 2
            # There each case pays for the whole prompt.
            if self.request.task.has_own_agent:
                size = max(size, CHARS_PER_TOKEN * fmean(each.tokens or 0 for each in episodes))
        room = self.context.project.authoring.reading_tokens * CHARS_PER_TOKEN
        return min(max(int(room / size), FEWEST_ASKED), MOST_ASKED)

    async def build(self, most: int) -> list[AuditedCase]:
        """Ask for up to `most` cases a version, and return those that are kept. Raises NoWorld."""
        for version in range(1, min(self.context.project.training.world_attempts, MOST_VERSIONS) + 1):
            address = self.address.at(version=version)
            program = await self._write(address, most)
            work = partial(self._audit, address, program, most)
            self.batches.append(batch := await self.context.journal.once("cases", address, CaseBatch, work))
            if batch.problem is None:
                return [each for each in self.cases if each.example]
            self.context.progress.say(
                f"{batch.task}: the cases of {batch.name} are refused: {clip(batch.problem, 200)}"
            )
        raise NoWorld(self.batches[-1].problem)

    async def _write(self, address: Address, most: int) -> CaseProgram:
        project, request = self.context.project, self.request
        chars = project.authoring.evidence_chars
        evidence = Evidence(
            request.episodes, chars // 2, exact=True, images=project.images_for("author"), schemas=False
        )
        told = [each for each in self.cases if each.refused_by and each.refused_by not in UNTOLD]
        prompt = render(
            __package__,
            "cases",
            order=request,
            project=project,
            samples=_fitting([legible(without_images(each)) for each in self.form.samples], chars),
            evidence=evidence.text,
            most=most,
            parts=clip(
                "\n\n".join(map(text_of_part, parts_of(request.harness).values())), project.authoring.code_chars
            ),
            earlier=[(each, [*dict.fromkeys(case.aspect for case in each.cases)]) for each in self.earlier],
            last=self.batches[-1] if self.batches else None,
            refusals=Counter(each.refused_by for each in told),
            refused=[
                (clip(legible(without_images(each.instance)), _SHOWN_CHARS), each)
                for each in told[:: len(told) // _REFUSALS_SHOWN + 1]
            ],
            audits=audits,
            case_bytes=CASE_BYTES,
        )
        wanted = CaseProgram.within(code_chars=project.authoring.code_chars)
        answer = await self.context.authors.ask(
            address, "author", prompt, wanted, images=evidence.images, may_miss=True
        )
        if answer is None:
            raise NoWorld("the author gave no usable cases")
        if not answer.source.strip():
            raise NoWorld(f"the author wrote no cases: {answer.idea}".removesuffix(": "))
        return answer

    async def _audit(self, address: Address, program: CaseProgram, most: int) -> CaseBatch:
        request = self.request
        batch = CaseBatch(
            node=request.node, task=request.task.id, **program.model_dump() | {"name": program.name or "cases"}
        )
        try:
            written = await generate(self.context.sandbox, program.source, most)
        except SandboxFault as fault:
            return batch.model_copy(update={"problem": f"the audit 'runs' failed: the program {fault}"})
        kept = [case for each in [*self.earlier, *self.batches] for case in each.cases if case.example]
        shown = _fitting(
            [legible(each.as_json()) for each in self.solved], self.context.project.authoring.evidence_chars // 2
        )
        solver = BlindSolver(self.context, address, request.task, request.prompt, self.solved[: len(shown)])
        known = {*self.practice, *(each.case.id for each in kept)}
        auditor = CaseAuditor(
            self.context,
            address,
            self.form,
            solver,
            self.sealed,
            self.held_out,
            known,
            [each.instance for each in kept],
        )
        cases = await auditor.audit(written)
        problem = coverage_problem([*self.cases, *cases])
        return batch.model_copy(
            update={"cases": tuple(cases), "problem": problem and f"the audit 'coverage' failed: {problem}"}
        )


def _fitting(texts: Sequence[str], chars: int) -> list[str]:
    """The first texts that fit in about `chars` characters, and always one."""
    kept = [clip(text, chars) for text in texts[:1]]
    for text in texts[1:]:
        if sum(map(len, kept)) + len(text) > chars:
            break
        kept.append(text)
    return kept


CASE_BYTES = 500_000
_GUEST = Path(__file__).with_name("cases_guest.py").read_text()


class _CasePage(Record):
    cases: tuple[WrittenCase | None, ...]
    more: bool


async def generate(sandbox: Sandbox, source: str, most: int) -> list[WrittenCase]:
    """Return the program's first `most` cases. Raises SandboxFault."""
    if (cases := await _run(sandbox, source, most)) != await _run(sandbox, source, most):
        raise SandboxFault("gave other cases when it was run again; use no clock and no unseeded chance")
    return cases


async def _run(sandbox: Sandbox, source: str, most: int) -> list[WrittenCase]:
    cases: list[WrittenCase] = []
    while True:
        inputs: JsonObject = {"source": source, "start": len(cases), "most": most, "page_bytes": CASE_BYTES}
        async with sandbox.cell() as cell:
            output, _ = await cell.run(_GUEST, inputs, None)
        try:
            page = _CasePage.model_validate(output)
        except ValueError as error:
            raise SandboxFault(f"gave something else than cases: {explain(error).partition(': ')[2]}") from None
        if None in page.cases:
            raise SandboxFault(f"gave a case that is empty, or larger than {CASE_BYTES:,} bytes")
        cases += filter(None, page.cases)
        if not (page.more and page.cases) or len(cases) >= most:
            return cases[:most]
