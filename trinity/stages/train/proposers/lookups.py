"""What the author can look up: episodes, candidates, the agent, solved cases and starters, each as text."""

import math
from collections import defaultdict
from collections.abc import Sequence

from trinity.config.project import Project
from trinity.core.data import compact, legible
from trinity.core.prompts import render
from trinity.core.text import clip, one_line
from trinity.harness.agent import DEFAULT_SYSTEM_PROMPT
from trinity.harness.module import Harness, lines_of
from trinity.harness.starters import Starter
from trinity.ledger.records.episodes import Episode
from trinity.stages.evidence import attach, exact_text
from trinity.stages.train.archive import TrainingCandidate
from trinity.stages.train.proposers.interface import ProposalRequest
from trinity.stages.train.proposers.moves import Look
from trinity.stages.train.screening import schemas_in

LINE_CHARS = 300
_PAGE_CHARS, _MOST_FOUND, _MOST_KINDS_OF_LOSS = 24_000, 12, 12


class Lookups:
    """Episodes are numbered from 1. Every case that is shown here is marked as read in the request."""

    def __init__(self, project: Project, request: ProposalRequest, starters: Sequence[Starter]) -> None:
        self._project, self._request, self._starters = project, request, starters
        self._numbers = {episode.address: number for number, (_, episode) in enumerate(request.episodes, 1)}
        self._images: list[str] = []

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
        known_schema, lines = self._schema(episode.task), [f"{self.heading(episode)}, of the task {episode.task}:"]
        known_prompt = lines_of(self._request.prompts.get(episode.task) or "")
        for number, step in enumerate(episode.steps, 1):
            if other := [each for each in lines_of(step.system or "") if each not in known_prompt]:
                lines.append(f"    From here, its system prompt has these other lines: {legible(other)}")
            is_known = number == 1 and compact(step.action_schema) == known_schema
            text = exact_text(step.model_copy(update={"action_schema": None}) if is_known else step)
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
                kinds[clip(one_line(feedback or episode.reason), LINE_CHARS)].append(number)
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
        return render(__package__, "agent", task=task, prompt=prompt, schema=self._schema(task_id))

    def _find(self, text: str) -> str:
        hits = []
        for _, episode in reversed(self._request.episodes):
            for number, step in enumerate(episode.steps, 1):
                line = exact_text(step.model_copy(update={"action_schema": None}))
                if (at := line.lower().find(text.lower())) >= 0:
                    hits.append((episode, number, line[max(at - LINE_CHARS // 2, 0) :][:LINE_CHARS]))
        self._request.show(episode for episode, _, _ in hits[:_MOST_FOUND])
        lost = sum(episode.value < 1 for episode, _, _ in hits)
        lines = [f"- {self.heading(episode)}, step {number}: {line}" for episode, number, line in hits[:_MOST_FOUND]]
        return "\n".join([f"{len(hits)} steps hold it, {lost} of them in lost episodes.", *lines])

    def _examples(self, text: str) -> str:
        found = self._request.examples.search(text, _MOST_FOUND)
        self._request.shown.update(each.case for each, _ in found)
        lines = [
            f"- {similarity:.2f} {legible(clip(each.text, LINE_CHARS))}: {legible([*each.before, each.answer])}"
            for each, similarity in found
        ]
        return "\n".join(lines) or "No case is solved yet."

    def _starter(self, name: str) -> str:
        module = {each.module.id: each.module for each in self._starters}[name]
        return render(__package__, "harness", harness=Harness(modules=(module,)))

    def _schema(self, task_id: str) -> str:
        real = [each for _, each in self._request.episodes if each.task == task_id and each.pool == "practice"]
        return next(map(compact, schemas_in(real)), "unknown")
