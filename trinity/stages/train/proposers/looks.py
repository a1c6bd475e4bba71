"""The author's tools: reading episodes, candidates and examples, and running a draft over recorded steps."""

import math
from collections import defaultdict
from collections.abc import Sequence

from trinity.config.project import Project
from trinity.core.data import compact, legible
from trinity.core.prompts import render
from trinity.core.text import clip, one_line
from trinity.harness.agent import DEFAULT_SYSTEM_PROMPT
from trinity.harness.module import Harness, Module, lines_of
from trinity.harness.patches import changed_parts, parts_of
from trinity.harness.starters import starters
from trinity.ledger.records.episodes import Episode
from trinity.stages.evidence import attach, exact_text
from trinity.stages.train.archive import TrainingCandidate
from trinity.stages.train.proposers.dossier import Dossier
from trinity.stages.train.proposers.drafts import Look
from trinity.stages.train.screening import schemas_in

_PAGE_CHARS, _LINE_CHARS = 24_000, 300
_MOST_FOUND, _MOST_KINDS, _TRIED_EPISODES, _TRIED_LINES = 12, 12, 60, 16


class Desk:
    """Renders what the author asks for, and marks each case that it shows in the dossier."""

    def __init__(self, project: Project, dossier: Dossier) -> None:
        self._project, self._dossier = project, dossier
        self._numbers = {episode.address: number for number, (_, episode) in enumerate(dossier.episodes, 1)}
        #: The hashes of the images that go with the next message, whose text names them by their place here.
        self.images: list[str] = []

    def answer(self, look: Look) -> str:
        """The answer to one look. A long one comes in pages, chosen by "page N" at the end of the argument."""
        argument, _, page = look.argument.strip().rpartition(" page ")
        argument, number = (argument, int(page)) if argument and page.isdecimal() else (look.argument.strip(), 1)
        try:
            text: str = getattr(self, f"_{look.tool}")(argument)
        except (LookupError, ValueError):
            return f"There is no {look.tool} {argument!r}."
        pages = math.ceil(len(text) / _PAGE_CHARS)
        more = (
            f'\n(Page {number} of {pages}. For another, ask for "{argument} page {number + 1}".)' if pages > 1 else ""
        )
        return text[(number - 1) * _PAGE_CHARS :][:_PAGE_CHARS] + more

    def trace(self, episode: Episode) -> str:
        self._dossier.show([episode])
        stated, lines = self._schema(episode.task), [f"{self.heading(episode)}, of the task {episode.task}:"]
        own = lines_of(self._dossier.prompts.get(episode.task) or "")
        for number, step in enumerate(episode.steps, 1):
            if step.system is not None and (other := [each for each in lines_of(step.system) if each not in own]):
                lines.append(f"    From here, its system prompt has these other lines: {legible(other)}")
            is_stated = number == 1 and compact(step.action_schema) == stated
            text = exact_text(step.model_copy(update={"action_schema": None}) if is_stated else step)
            lines.append(f"[{number}] {text}{attach(step, self.images, self._project.images_for('author'))}")
            if step.decision.problem:
                lines.append(f"    Its reply was {legible(step.decision.reply)}: {step.decision.problem}")
        last = f" The last observation: {legible(episode.last.text)}" if episode.last else ""
        return "\n".join([*lines, f"It ended because {episode.reason}.{last}"])

    def heading(self, episode: Episode) -> str:
        number = self._numbers[episode.address]
        fate = episode.outcome if episode.grade is None else f"scored {episode.grade:.0%}"
        where = " in a model-written world" * (episode.pool == "world")
        return f"Episode {number} (candidate {self._dossier.episodes[number - 1][0].number}, {fate}{where})"

    def failures(self) -> list[tuple[str, list[int]]]:
        """The commonest ways in which cases are still lost, each with the numbers of its episodes.

        A case counts once: by the leader's last episode on it, or else by the last of any candidate.
        """
        kinds, latest = defaultdict(list), {}
        for _, episode in sorted(self._dossier.episodes, key=lambda pair: pair[0] is self._dossier.leader):
            latest[episode.task, episode.case.id] = episode
        for number, episode in sorted((self._numbers[each.address], each) for each in latest.values()):
            if episode.value < 1:
                feedback = next((step.feedback for step in reversed(episode.steps) if step.feedback), None)
                kinds[clip(one_line(feedback or episode.reason), _LINE_CHARS)].append(number)
        return sorted(kinds.items(), key=lambda kind: -len(kind[1]))[:_MOST_KINDS]

    def standing(self, candidate: TrainingCandidate) -> str:
        standings, origin = self._dossier.standings, f"from {candidate.parent.number}" if candidate.parent else "bare"
        head = f"Candidate {candidate.number} ({origin}): {candidate.summary}".removesuffix(": ")
        if candidate.problem or candidate.parent is None:
            return f"{head}. Rejected: {candidate.problem}" if candidate.problem else head
        lead, gain = (standings.ranking.lead(candidate.number, other) for other in (candidate.parent.number, 0))
        return (
            f"{head}. {100 * lead.mean:+.1f} (error {100 * lead.error:.1f}) points over its parent, "
            f"{100 * gain.mean:+.1f} over bare, "
            f"at {standings.cost(candidate):.1f} times the tokens; {standings.episodes(candidate)} episodes."
        )

    async def trial(self, old: Harness, new: Harness) -> str:
        """Say what each new or changed module would have done in the recorded episodes."""
        parts, screen, lines = parts_of(new), self._dossier.screen, []
        episodes = (
            screen.episodes[: _TRIED_EPISODES // 2],
            screen.episodes[_TRIED_EPISODES // 2 :][-_TRIED_EPISODES // 2 :],
        )
        for module in (
            part for name in changed_parts(old, new) if isinstance(part := parts.get(name), Module) and part.source
        ):
            said = [(each, await screen.dry_run.remarks(module, [each])) for half in episodes for each in half]
            lines.append(
                f"{module.id} acts in {_share(said, won=False)} lost and {_share(said, won=True)} won episodes."
            )
            remarks = [(each, step, text) for each, texts in said for step, text in enumerate(texts, 1) if text]
            for episode, step, text in remarks[:: max(len(remarks) // _TRIED_LINES, 1)][:_TRIED_LINES]:
                self._dossier.show([episode])
                seen = legible(clip(episode.steps[step - 1].observation.text, _LINE_CHARS))
                lines.append(
                    f"- {self.heading(episode)}, step {step}, on {seen}: {legible(clip(text, 2 * _LINE_CHARS))}"
                )
        return "\n".join(lines)

    def _episode(self, number: str) -> str:
        return self.trace({str(place): each for place, (_, each) in enumerate(self._dossier.episodes, 1)}[number])

    def _candidate(self, number: str) -> str:
        candidate = {
            str(each.number): each for each in [self._dossier.standings.candidates[0], *self._dossier.candidates]
        }[number]
        played = [self.heading(episode) for each, episode in self._dossier.episodes if each is candidate]
        parts = render(__package__, "harness", harness=candidate.harness)
        return "\n".join([self.standing(candidate), parts, f"In practice: {'; '.join(played) or 'no episode'}."])

    def _agent(self, task_id: str) -> str:
        task = {each.id: each for each in self._dossier.tasks}[task_id]
        prompt = self._dossier.prompts[task.id]
        return (
            f"The task {task.id}, of {task.action_budget} actions at most. {task.description}\n"
            f"The agent's own system prompt: {legible(DEFAULT_SYSTEM_PROMPT if prompt is None else prompt)}\n"
            f"Its actions and tools, as a schema: {self._schema(task.id)}"
        ) + f"\n{render(__package__, 'own_agent')}" * task.has_own_agent

    def _find(self, text: str) -> str:
        hits = [
            (episode, number, line[max(at - _LINE_CHARS // 2, 0) :][:_LINE_CHARS])
            for _, episode in reversed(self._dossier.episodes)
            for number, step in enumerate(episode.steps, 1)
            if (at := (line := exact_text(step.model_copy(update={"action_schema": None}))).lower().find(text.lower()))
            >= 0
        ]
        self._dossier.show(episode for episode, _, _ in hits[:_MOST_FOUND])
        lost = sum(episode.value < 1 for episode, _, _ in hits)
        lines = [f"- {self.heading(episode)}, step {number}: {line}" for episode, number, line in hits[:_MOST_FOUND]]
        return "\n".join([f"{len(hits)} steps hold it, {lost} of them in lost episodes.", *lines])

    def _examples(self, text: str) -> str:
        found = self._dossier.bank.search(text, _MOST_FOUND)
        self._dossier.shown.update(each.case for each, _ in found)
        lines = [
            f"- {similarity:.2f} {legible(clip(each.text, _LINE_CHARS))}: {legible([*each.before, each.answer])}"
            for each, similarity in found
        ]
        return "\n".join(lines) or "No case is solved yet."

    def _starter(self, name: str) -> str:
        module = {each.module.id: each.module for each in starters() if self._project.training.starters}[name]
        return render(__package__, "harness", harness=Harness(modules=(module,)))

    def _schema(self, task_id: str) -> str:
        schemas = schemas_in(
            [each for _, each in self._dossier.episodes if each.task == task_id and each.pool == "practice"]
        )
        return compact(schemas[0]) if schemas else "unknown"


def _share(said: Sequence[tuple[Episode, Sequence[str]]], *, won: bool) -> str:
    own = [any(texts) for episode, texts in said if (episode.value >= 1) == won]
    return f"{sum(own)} of {len(own)}"
