"""The author's tools: "look" shows it episodes, candidates and examples, and "try" runs its draft without a model."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from trinity.config.project import Project
from trinity.core.data import JsonObject, Record, compact, legible
from trinity.core.driver import Observation
from trinity.core.model import Address
from trinity.core.prompts import render
from trinity.core.text import clip, one_line
from trinity.harness.agent import DEFAULT_SYSTEM_PROMPT
from trinity.harness.examples import SolvedCase
from trinity.harness.module import Harness, Module, changed_parts
from trinity.harness.runner import ModuleFault, running
from trinity.harness.starters import Starter
from trinity.ledger.records.episodes import Episode
from trinity.runtime.context import Context
from trinity.stages.evidence import attach, definitions_of_tools, transcript
from trinity.stages.train.archive import TrainingCandidate
from trinity.stages.train.proposers import ProposalRequest, ProposedChange
from trinity.stages.train.proposers.moves import Look
from trinity.stages.train.screening import schemas_in

_LINE_CHARS, _TOOL_EPISODES = 300, 5
_PAGE_CHARS, _MOST_FOUND, _MOST_KINDS_OF_LOSS = 24_000, 12, 12
#: Act modules are scored on this many solved cases, or on as many as fit in this time.
MOST_CASES, MOST_SECONDS = 600, 60
#: If the time allowed fewer cases than this, the author is told so.
_ENOUGH_CASES = 100
#: Other modules run over this many of the worst episodes, and as many of the best.
_EPISODES_AT_EACH_END = 30
_MISSES_SHOWN, _REMARKS_SHOWN = 12, 16


class Lookups:
    """Episodes are numbered from 1. Every case that is shown here is marked as read in the request."""

    def __init__(self, project: Project, request: ProposalRequest, starters: Sequence[Starter]) -> None:
        self._project, self._request, self._starters = project, request, starters
        self._numbers = {episode.address: number for number, (_, episode) in enumerate(request.episodes, 1)}
        self._images: list[str] = []
        self._tools_by_task: dict[str, list[str]] = {}

    def answer(self, look: Look) -> str:
        """Answer one look. A long answer comes in pages, which are chosen by "page N" at the end of the argument."""
        tools = {
            "episode": self._episode,
            "candidate": self._candidate,
            "agent": self._agent,
            "find": self._find,
            "examples": self._examples,
            "starter": self._starter,
        }
        argument, _, page = look.argument.strip().rpartition(" page ")
        argument, number = (argument, int(page)) if argument and page.isdecimal() else (look.argument.strip(), 1)
        try:
            text = tools[look.tool](argument)
        except (LookupError, ValueError):
            return f"There is no {look.tool} {argument!r}."
        if (pages := math.ceil(len(text) / _PAGE_CHARS)) <= 1:
            return text
        more = f'(Page {number} of {pages}. For another, ask for "{argument} page {number + 1}".)'
        return f"{text[(number - 1) * _PAGE_CHARS :][:_PAGE_CHARS]}\n{more}"

    def take_images(self) -> list[str]:
        """The hashes of the images that go with the next message, whose text names them by their place in this list."""
        images, self._images = self._images, []
        return images

    def trace(self, episode: Episode) -> str:
        """A whole episode, step by step."""
        self._request.show([episode])
        lines = [f"{self.heading(episode)}, of the task {episode.task}:"]
        known = self._tools(episode.task)
        lines += [each for each in definitions_of_tools([episode], self._request.site) if each not in known]
        for number, (step, text) in enumerate(zip(episode.steps, self._transcript(episode), strict=True), 1):
            lines.append(f"[{number}] {text}{attach(step, self._images, self._project.images_for('author'))}")
            if step.decision.problem:
                lines.append(f"    Its reply was {legible(step.decision.reply)}: {step.decision.problem}")
        last = f" The last observation: {legible(episode.last.text)}" if episode.last else ""
        return "\n".join([*lines, f"It ended because {episode.reason}.{last}"])

    def heading(self, episode: Episode) -> str:
        number = self._numbers[episode.address]
        played_by, _ = self._request.episodes[number - 1]
        outcome = episode.outcome if episode.grade is None else f"scored {episode.grade:.0%}"
        where = " in a model-written world" * (episode.pool == "world")
        return f"Episode {number} (candidate {played_by.number}, {outcome}{where})"

    def commonest_losses(self) -> list[tuple[str, list[int]]]:
        """The commonest ways in which cases are still lost, each with the numbers of its episodes.

        A case counts once: by the leader's last episode on it, or else by the last episode of any candidate.
        """
        leaders_last = sorted(self._request.episodes, key=lambda pair: pair[0] is self._request.leader)
        latest = {(each.task, each.case.id): each for _, each in leaders_last}
        kinds = defaultdict(list)
        for number, episode in sorted((self._numbers[each.address], each) for each in latest.values()):
            if episode.value < 1:
                feedback = next((step.feedback for step in reversed(episode.steps) if step.feedback), None)
                kinds[clip(one_line(feedback or episode.reason), _LINE_CHARS)].append(number)
        return sorted(kinds.items(), key=lambda kind: -len(kind[1]))[:_MOST_KINDS_OF_LOSS]

    def candidate_line(self, candidate: TrainingCandidate) -> str:
        if candidate.parent is None:
            return "Candidate 0 is the bare agent."
        result = f"Rejected: {candidate.problem}" if candidate.problem else self._request.result_of(candidate)
        return f"Candidate {candidate.number} (from {candidate.parent.number}): {candidate.summary}. {result}"

    def _episode(self, number: str) -> str:
        return self.trace({str(place): each for place, (_, each) in enumerate(self._request.episodes, 1)}[number])

    def _candidate(self, number: str) -> str:
        candidate = {str(each.number): each for each in [*self._request.bases, *self._request.history]}[number]
        played = [self.heading(episode) for by, episode in self._request.episodes if by is candidate]
        parts = render(__package__, "harness", harness=candidate.harness)
        return "\n".join([self.candidate_line(candidate), parts, f"In practice: {'; '.join(played) or 'no episode'}."])

    def _agent(self, task_id: str) -> str:
        task, prompt = {each.id: each for each in self._request.tasks}[task_id], self._request.prompts[task_id]
        prompt = DEFAULT_SYSTEM_PROMPT if prompt is None else prompt
        schema, tools = self._schema(task_id), self._tools(task_id)
        return render(
            __package__,
            "agent",
            task=task,
            prompt=prompt,
            schema="unknown" if schema is None else compact(schema),
            tools=tools,
        )

    def _find(self, text: str) -> str:
        hits = []
        for _, episode in reversed(self._request.episodes):
            schemas = {legible(step.action_schema): "" for step in episode.steps}
            for number, line in enumerate(self._transcript(episode, schemas), 1):
                if (at := line.lower().find(text.lower())) >= 0:
                    hits.append((episode, number, line[max(at - _LINE_CHARS // 2, 0) :][:_LINE_CHARS]))
        self._request.show(episode for episode, _, _ in hits[:_MOST_FOUND])
        lost = sum(episode.value < 1 for episode, _, _ in hits)
        lines = [f"- {self.heading(episode)}, step {number}: {line}" for episode, number, line in hits[:_MOST_FOUND]]
        return "\n".join([f"{len(hits)} steps hold it, {lost} of them in lost episodes.", *lines])

    def _examples(self, text: str) -> str:
        found = self._request.examples.search(text, _MOST_FOUND)
        self._request.shown.update(each.case for each, _ in found)
        lines = [
            f"- {similarity:.2f} {legible(clip(each.text, _LINE_CHARS))}: {legible([*each.before, each.answer])}"
            for each, similarity in found
        ]
        return "\n".join(lines) or "No case is solved yet."

    def _starter(self, name: str) -> str:
        module = {each.module.id: each.module for each in self._starters}[name]
        return render(__package__, "harness", harness=Harness(modules=(module,)))

    def _transcript(self, episode: Episode, known: Mapping[str, str] | None = None) -> list[str]:
        if known is None:
            # Where the schema changes during an episode, a step without one would seem to keep the changed one.
            is_steady = len(schemas_in([episode])) < 2
            known = {legible(self._schema(episode.task)): "" if is_steady else "(the agent's usual one)"}
        return transcript(episode, self._request.site, self._request.prompts.get(episode.task), known)

    def _practice(self, task_id: str) -> list[Episode]:
        return [each for _, each in self._request.episodes if each.task == task_id and each.pool == "practice"]

    def _schema(self, task_id: str) -> JsonObject | None:
        return next(iter(schemas_in(self._practice(task_id))), None)

    def _tools(self, task_id: str) -> list[str]:
        """The site's tools as the first few episodes define them. Any other is given with its episode."""
        if task_id not in self._tools_by_task:
            self._tools_by_task[task_id] = definitions_of_tools(
                self._practice(task_id)[:_TOOL_EPISODES], self._request.site
            )
        return self._tools_by_task[task_id]


class SolvedCasesReport(Record):
    report: str = ""
    #: The ids of the cases that it quotes.
    shown: tuple[str, ...] = ()


class _Answer(NamedTuple):
    """What act modules did on one solved case."""

    is_right: bool = False
    #: "" if they left the case to the model, or asked it.
    did: str = ""


class DraftTrials:
    """The trials of one conversation. A harness answers a case once, however many drafts are compared with it."""

    def __init__(self, context: Context, request: ProposalRequest, lookups: Lookups) -> None:
        self._context, self._request, self._lookups = context, request, lookups
        self._answers: dict[tuple[str, str], _Answer] = {}

    async def report(self, address: Address, change: ProposedChange) -> str:
        """Say what each new or changed module would have done."""
        old, new = change.base.harness, change.harness
        scored = await self._on_solved_cases(address, _acting_part(old), _acting_part(new))
        changed = (module for name in changed_parts(old, new) if (module := new.find(name)) and module.source)
        others = [await self._on_episodes(each) for each in changed if not (scored and each.when == "decision")]
        return "\n".join(filter(None, [scored, *others]))

    async def _on_episodes(self, module: Module) -> str:
        screen, each_end = self._request.screen, _EPISODES_AT_EACH_END
        episodes = [*screen.episodes[:each_end], *screen.episodes[each_end:][-each_end:]]
        said = [(each, await screen.dry_run.remarks(module, [each])) for each in episodes]
        lines = [f"{module.id} acts in {_share(said, won=False)} lost and {_share(said, won=True)} won episodes."]
        remarks = [(each, step, text) for each, texts in said for step, text in enumerate(texts, 1) if text]
        for episode, step, text in remarks[:: max(len(remarks) // _REMARKS_SHOWN, 1)][:_REMARKS_SHOWN]:
            self._request.show([episode])
            seen, remark = clip(episode.steps[step - 1].observation.text, _LINE_CHARS), clip(text, 2 * _LINE_CHARS)
            lines.append(f"- {self._lookups.heading(episode)}, step {step}, on {legible(seen)}: {legible(remark)}")
        return "\n".join(lines)

    async def _on_solved_cases(self, address: Address, old: Harness, new: Harness) -> str:
        """Say how often the act modules of `new` give the known answer, and what they miss. "" if they give none."""
        if not new.modules or (schema := self._shared_schema()) is None:
            return ""
        # The clock decides how far it gets, so a resume has to read the result from the journal.
        work = partial(self._score, old, new, schema)
        scored = await self._context.journal.once("rehearsal", address, SolvedCasesReport, work)
        self._request.shown.update(scored.shown)
        return scored.report

    def _shared_schema(self) -> JsonObject | None:
        """A solved case holds only its text, so it can be played again only if all else is the same in every case."""
        at_site = (each.at_site(self._request.site) for _, each in self._request.episodes if each.pool == "practice")
        played = [each for each in at_site if each.steps]
        schemas, openings = schemas_in(played), [each.steps[0].observation for each in played]
        is_text = all(each.data is None and not each.images for each in openings)
        return schemas[0] if is_text and len({*map(compact, schemas)}) == 1 else None

    async def _score(self, old: Harness, new: Harness, schema: JsonObject) -> SolvedCasesReport:
        # The last cases are the ones that races use least.
        solved = reversed(self._request.examples.cases)
        cases = [each for each in solved if not (each.before or each.model_written)][:MOST_CASES]
        end, played = time.monotonic() + MOST_SECONDS, []
        for case in cases:
            for harness in (old, new):
                if (harness.id, case.case) not in self._answers:
                    self._answers[harness.id, case.case] = await self._answer(harness, case, schema)
            played.append((case, self._answers[old.id, case.case], self._answers[new.id, case.case]))
            if time.monotonic() >= end:
                break
        return _report_of(played, len(cases))

    async def _answer(self, harness: Harness, case: SolvedCase, schema: JsonObject) -> _Answer:
        async with running(harness, self._context.sandbox, case.case) as runner:
            await runner.begin_step(Observation(text=case.text), schema)
            try:
                notes = await runner.run("decision")
                answer = _Answer(runner.state.proposal == case.answer, notes[0].text) if notes else _Answer()
            except ModuleFault as fault:
                answer = _Answer(did=str(fault))
        return _Answer() if runner.services.asks_in_step else answer


def _acting_part(harness: Harness) -> Harness:
    return Harness(modules=tuple(harness.modules_at("decision")), examples=harness.examples)


def _share(said: Sequence[tuple[Episode, Sequence[str]]], *, won: bool) -> str:
    spoke = [any(texts) for episode, texts in said if (episode.value >= 1) == won]
    return f"{sum(spoke)} of {len(spoke)}"


def _report_of(played: Sequence[tuple[SolvedCase, _Answer, _Answer]], cases: int) -> SolvedCasesReport:
    """`played` holds each case that there was time for, with the answers of the base and of the draft."""
    if not (decided := sum(bool(new.did) for _, _, new in played)):
        return SolvedCasesReport()
    before = {case.case for case, old, _ in played if old.is_right}
    after = {case.case for case, _, new in played if new.is_right}
    lines = [
        f"Of {len(played)} solved cases, each left out of the examples in its turn, the act modules decide {decided} "
        f"without the model, and give exactly the known answer in {len(after)}."
    ]
    if before:
        gained, lost = len(after - before), len(before - after)
        lines.append(f"The base gives it in {len(before)}: {gained} are gained and {lost} lost.")
    if len(played) < min(cases, _ENOUGH_CASES):
        lines.append(f"{MOST_SECONDS} s were too few for all {cases} cases. Slowness costs no points within the limit.")
    missed = [(case, new.did) for case, _, new in played if new.did and not new.is_right][:_MISSES_SHOWN]
    for case, did in missed:
        known = clip(compact(case.answer), _LINE_CHARS)
        lines.append(f"- On {legible(clip(case.text, _LINE_CHARS))}: {clip(did, _LINE_CHARS)}; known: {known}")
    return SolvedCasesReport(report="\n".join(lines), shown=tuple(case.case for case, _ in missed))
