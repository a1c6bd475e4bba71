"""The Creator of generated cases. It writes a program that gives new cases for the real environment."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Annotated

from trinity.core.data import JsonObject, Record, legible
from trinity.core.model import Address
from trinity.core.text import clip, explain
from trinity.harness.module import parts_of, text_of_part
from trinity.ledger.records.training import AuditedCase, CaseBatch, without_images
from trinity.models.structured import AuthorReply, sized
from trinity.runtime.player import EpisodeSpec
from trinity.sandbox.cells import Sandbox, SandboxFault
from trinity.stages.analyse import CHARS_PER_TOKEN
from trinity.stages.evidence import Evidence
from trinity.stages.train.worlds.case_audits import (
    LEAST_ASPECTS,
    LEAST_CASES,
    UNTOLD,
    CaseAuditor,
    RealCases,
    WrittenCase,
    coverage_problem,
)
from trinity.stages.train.worlds.creator import BuiltWorld, Creator, CreatorMemory, NoWorld, WorldRequest, WorldSummary
from trinity.stages.train.worlds.solving import BlindSolver

MOST_VERSIONS, FEWEST_ASKED, MOST_ASKED = 2, 16, 240
_CASE_BYTES, _IMAGE_CHARS, _REFUSALS_SHOWN, _IDEA_CHARS, _SHOWN_CHARS = 500_000, 3000, 12, 600, 600
_GUEST = Path(__file__).with_name("cases_guest.py").read_text()


class CaseProgram(AuthorReply):
    name: Annotated[str, sized(0, 40)]
    idea: Annotated[str, sized(0, _IDEA_CHARS)]
    source: Annotated[str, sized(0, "code_chars")]


class _CasePage(Record):
    """As many cases as fit in one answer of the sandbox. None stands for a case that is too large."""

    cases: tuple[WrittenCase | None, ...]
    more: bool


class CaseCreator(Creator[CaseProgram, CaseBatch]):
    """A repair adds to the cases that earlier versions got through the audits."""

    event, stored_as = "cases", CaseBatch

    def __init__(self, request: WorldRequest, memory: CreatorMemory, real: RealCases, most_episodes: int) -> None:
        """`most_episodes` limits a version's cases if the reviewer has to play each through the user's own agent."""
        super().__init__(request, memory)
        self._real, self._limits = real, self.context.project.authoring
        self._most = min(self._affordable(), most_episodes if request.task.has_own_agent else MOST_ASKED)
        self._earlier = [each for each in memory.batches if each.task == request.task.id]

    @property
    def _cases(self) -> list[AuditedCase]:
        return [case for batch in self.versions for case in batch.cases]

    def summary(self) -> WorldSummary:
        name, idea = (self.versions[-1].name, self.versions[-1].idea) if self.versions else ("", "")
        reviewed = sum(each.refused_by in (None, "answer confirmed") for each in self._cases)
        refused = Counter[str](each.refused_by for each in self._cases if each.refused_by)
        return WorldSummary("cases", name, idea, reviewed if self.request.task.has_own_agent else 0, refused)

    def _affordable(self) -> int:
        """Estimate how many cases the reviewer can solve within `reading_tokens`."""
        task, episodes = self.request.task, [each for each in self.request.episodes if each.steps]
        chars = fmean(len(legible(without_images(each))) for each in self._real.samples)
        if episodes:
            # A lost episode often ends early, so only won ones show how many steps a case takes.
            won = [len(each.steps) for each in episodes if each.won]
            steps = fmean(won) if won else max(len(episodes[0].steps), min(task.action_budget, 3))
            chars += _IMAGE_CHARS * len(episodes[0].steps[0].observation.images)
            # At each step the reviewer reads all the steps before it again.
            chars *= steps * (steps + 1) / 2
            if task.has_own_agent:  # Each case then pays for the agent's whole prompt.
                chars = max(chars, CHARS_PER_TOKEN * fmean(each.tokens or 0 for each in episodes))
        return min(max(int(self._limits.reading_tokens * CHARS_PER_TOKEN / chars), FEWEST_ASKED), MOST_ASKED)

    async def _draft(self, address: Address) -> CaseProgram:
        request, chars, images = self.request, self._limits.evidence_chars, self.context.project.images_for("author")
        evidence = Evidence(request.episodes, chars // 2, exact=True, images=images, schemas=False)
        told = [each for each in self._cases if each.refused_by and each.refused_by not in UNTOLD]
        shown = told[:: len(told) // _REFUSALS_SHOWN + 1]
        prompt = await request.render(
            "cases",
            samples=_fitting([legible(without_images(each)) for each in self._real.samples], chars),
            parts=clip("\n\n".join(map(text_of_part, parts_of(request.harness).values())), self._limits.code_chars),
            evidence=evidence.text,
            earlier=self._earlier,
            last=self.versions[-1] if self.versions else None,
            refusals=Counter(each.refused_by for each in told),
            refused=[(clip(legible(without_images(each.instance)), _SHOWN_CHARS), each) for each in shown],
            most=self._most,
            least={"cases": LEAST_CASES, "aspects": LEAST_ASPECTS},
            case_bytes=_CASE_BYTES,
        )
        wanted = CaseProgram.within(code_chars=self._limits.code_chars)
        answer = await request.ask(address, prompt, wanted, "cases", images=evidence.images, may_miss=True)
        if not answer.source.strip():
            raise NoWorld(f"the author wrote no cases: {answer.idea}".removesuffix(": "))
        return answer

    async def _audit(self, address: Address, draft: CaseProgram) -> CaseBatch:
        request, solved, name = self.request, self._real.solved, draft.name or "cases"
        batch = partial(
            CaseBatch, node=request.node, task=request.task.id, name=name, idea=draft.idea, source=draft.source
        )
        try:
            written = await generate(self.context.sandbox, draft.source, self._most)
        except SandboxFault as fault:
            return batch(problem=f"the audit 'runs' failed: the program {fault}")
        shown = _fitting([legible(each.as_json()) for each in solved], self._limits.evidence_chars // 2)
        kept = [case for each in [*self._earlier, *self.versions] for case in each.cases if case.example]
        solver = BlindSolver(request, address, solved[: len(shown)])
        cases = await CaseAuditor(request, address, self._real).audit(written, kept, solver)
        problem = coverage_problem([*self._cases, *cases])
        return batch(cases=tuple(cases), problem=problem and f"the audit 'coverage' failed: {problem}")

    def _can_afford_repair(self) -> bool:
        return len(self.versions) < MOST_VERSIONS

    async def _finish(self, address: Address) -> BuiltWorld:
        self.memory.batches += self.versions
        kept = [each for each in self._cases if each.example]
        # Sorting by id mixes the aspects, so that the first few cases are a fair sample.
        cases = sorted((each.case for each in kept), key=lambda case: case.id)
        specs = [EpisodeSpec(self.request.task, "world", case) for case in cases]
        return BuiltWorld(specs, [each.example for each in kept if each.example], [])


async def generate(sandbox: Sandbox, source: str, most: int) -> list[WrittenCase]:
    """Run the Creator's program, and return its first `most` cases. Raises SandboxFault."""
    if (cases := await _run(sandbox, source, most)) != await _run(sandbox, source, most):
        raise SandboxFault("gave other cases when it was run again; use no clock and no unseeded randomness")
    return cases


async def _run(sandbox: Sandbox, source: str, most: int) -> list[WrittenCase]:
    cases: list[WrittenCase] = []
    while True:
        inputs: JsonObject = {"source": source, "start": len(cases), "most": most, "page_bytes": _CASE_BYTES}
        async with sandbox.cell() as cell:
            output, _ = await cell.run(_GUEST, inputs, None)
        try:
            page = _CasePage.model_validate(output)
        except ValueError as error:
            raise SandboxFault(f"gave something other than cases: {explain(error).partition(': ')[2]}") from None
        if None in page.cases:
            raise SandboxFault(f"gave a case that is empty, or larger than {_CASE_BYTES:,} bytes")
        cases += filter(None, page.cases)
        if not (page.more and page.cases) or len(cases) >= most:
            return cases[:most]


def _fitting(texts: Sequence[str], chars: int) -> list[str]:
    """Return the first texts that fit in about `chars` characters, and always at least one."""
    kept = [clip(text, chars) for text in texts[:1]]
    for text in texts[1:]:
        if sum(map(len, kept)) + len(text) > chars:
            break
        kept.append(text)
    return kept
