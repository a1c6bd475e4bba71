"""The Creator of tuned and coded worlds. It builds the Evolver's design, and repairs its code or its difficulty."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

from trinity.adapters.coded import MAX_WORLD_QUESTIONS, CodedWorld
from trinity.adapters.playable import Case, Playable
from trinity.core.data import seed_for
from trinity.core.driver import Axis
from trinity.core.errors import TechnicalFailure
from trinity.core.model import Address
from trinity.core.text import clip
from trinity.ledger.records.episodes import Episode
from trinity.ledger.records.training import Audit, CreatorRule, WorldAttempt, WorldProgram
from trinity.models.structured import AuthorReply, chosen, sized
from trinity.runtime.evaluate import evaluate
from trinity.runtime.player import EpisodeSpec
from trinity.stages.evidence import Evidence
from trinity.stages.train.worlds.audits import Auditor, audit_scope, audit_tools, scope_of
from trinity.stages.train.worlds.creator import (
    SCREENING_EPISODES,
    SHOWN,
    BuiltWorld,
    Creator,
    CreatorMemory,
    NoWorld,
    RuleCheck,
    WorldOutcome,
    WorldRequest,
    WorldSummary,
)
from trinity.stages.train.worlds.evolver import IDEA_CHARS, Design, Direction, Draft, evolve
from trinity.stages.train.worlds.plays import BLIND_INSTANCES, MOST_BLIND_WINS

_SCRIPT_CHARS, _SKILL_CHARS, _RULE_CHARS, _REASON_CHARS, _PRINTED_CHARS = 4000, 400, 100, 600, 3000


class WrittenWorld(AuthorReply):
    source: Annotated[str, sized(1, "code_chars")]
    trial: Annotated[str, sized(0, _SCRIPT_CHARS)]


class RepairedWorld(WrittenWorld):
    idea: Annotated[str, sized(0, IDEA_CHARS)]
    skill: Annotated[str, sized(0, _SKILL_CHARS)]
    rule_description: Annotated[str, sized(0, _RULE_CHARS)]
    rule_source: Annotated[str, sized(0, _SCRIPT_CHARS)]


class MovePick(AuthorReply):
    move: Annotated[str, chosen("moves")]


class WorldReview(AuthorReply):
    reason: Annotated[str, sized(1, _REASON_CHARS)]
    needs_capability: bool


class DesignCreator(Creator[Draft, WorldAttempt]):
    event, stored_as = "world", WorldAttempt

    def __init__(self, request: WorldRequest, memory: CreatorMemory, most_episodes: float) -> None:
        """`most_episodes` limits the screenings of all attempts together. The first one is always played."""
        super().__init__(request, memory)
        self._project, self._checks, self._most_episodes = self.context.project, request.checks, most_episodes
        self._axes: Sequence[Axis] = ()
        #: The rules that came with repairs, each with the repair's address and the version that it should refuse.
        self._offered_rules: list[tuple[Address, CreatorRule, WorldAttempt]] = []

    async def build(self) -> BuiltWorld:
        if not self._project.training.world_attempts:
            raise NoWorld("world_attempts is 0")
        if self._checks.generates and self._project.training.worlds == "cases":
            raise NoWorld("no cases can be generated for this task")
        if self.request.task.has_own_agent:
            raise NoWorld("the user's own agent cannot play in a built world")
        try:
            return await super().build()
        except NoWorld as reason:
            outcome = clip(f"it could not be used: {reason}", 300)
            self.memory.outcomes += [WorldOutcome(last, outcome) for last in self.versions[-1:]]
            raise

    def summary(self) -> WorldSummary:
        screened = self._checks.screening * sum(attempt.world is not None for attempt in self.versions)
        name, program = (self.versions[-1].label, self.versions[-1].program) if self.versions else ("", None)
        return WorldSummary("coded" if program else "tuned", name, program.idea if program else "", screened, {})

    async def _draft(self, address: Address) -> Draft:
        """Return the Evolver's design at first. A repair changes the difficulty if it can, and otherwise the code."""
        if not self.versions:
            design, program = await evolve(self.request, self.memory)
            self._axes = design.axes
            return Draft(design, program and await self._write(address, design, program))
        last = self.versions[-1]
        design, chars = Design(self._axes, last.design), self._project.authoring.evidence_chars // 4
        episodes = await self._screening(self.request.address.at(world=len(self.versions)), last)
        screening = Evidence(episodes, chars, exact=True).text
        # Another difficulty cannot fix code that has failed an audit.
        if not (last.program and last.failed) and (moved := await self._move(address, design, screening)):
            return Draft(moved, last.program)
        if last.program is None:
            raise NoWorld(f"{last.problem}, and no setting is left to try")
        return Draft(design, await self._write(address, design, last.program, screening))

    async def _write(
        self, address: Address, design: Design, program: WorldProgram, screening: str = ""
    ) -> WorldProgram:
        """Have the author write or repair a coded world, and note the skill and the rule that come with a repair."""
        project, scope, limits = self._project, scope_of(self.versions), self._project.authoring
        images = min(project.images_for("author"), 2)
        evidence = Evidence(self.request.episodes[:2], limits.evidence_chars // 4, exact=True, images=images)
        prompt = await self.request.render(
            "write",
            program=program,
            design=design,
            evidence=evidence.text,
            skills=self.memory.skills[-SHOWN:],
            rules=self.memory.rules[-SHOWN:],
            earlier=self.versions,
            scope=scope and scope[1],
            screening=screening,
            blind_wins=(MOST_BLIND_WINS, BLIND_INSTANCES),
            asks=MAX_WORLD_QUESTIONS,
        )
        wanted = (RepairedWorld if self.versions else WrittenWorld).within(code_chars=limits.code_chars)
        answer, idea = await self.request.ask(address, prompt, wanted, "code", images=evidence.images), program.idea
        if isinstance(answer, RepairedWorld):
            idea = answer.idea.strip() or idea
            if (skill := answer.skill.strip()) and skill not in self.memory.skills:
                self.memory.skills.append(skill)
            if answer.rule_source.strip():
                rule = CreatorRule(description=answer.rule_description.strip() or "a rule", source=answer.rule_source)
                self._offered_rules.append((address, rule, self.versions[-1]))
        return WorldProgram(name=program.name, idea=idea, source=answer.source, trial=answer.trial)

    async def _move(self, address: Address, design: Design, screening: str) -> Design | None:
        """Choose an untried design that differs from this one on a single axis. Return None if there is none."""
        last = self.versions[-1]
        same_code = [attempt for attempt in self.versions if attempt.program == last.program]
        directions: list[Direction] = ["easier", "harder"]
        if last.screening_wins is not None:
            directions = ["harder"] if last.screening_wins else ["easier"]
        moves = {
            move.change_from(design): move
            for direction in directions
            for move in design.moves(direction)
            # The easiest design is left out, since it has no easier one as its control.
            if all(move.settings != tried.design for tried in same_code) and move.moves("easier")
        }
        if len(moves) < 2:
            return next(iter(moves.values()), None)
        prompt = await self.request.render(
            "move", attempts=same_code, axes=design.axes, screening=screening, moves=moves
        )
        return moves[(await self.request.ask(address, prompt, MovePick.within(moves=moves), "repair")).move]

    async def _audit(self, address: Address, draft: Draft) -> WorldAttempt:
        """Play the routes, screen the world with the agent, and have it reviewed. Stop at the first that fails."""
        attempt, program = await self._play_routes(draft), draft.program
        if attempt.problem is None:
            try:
                attempt = await self._screen(address, attempt)
            except TechnicalFailure as failure:
                attempt = attempt.with_audits(Audit(name="runs", problem=str(failure)))
        if attempt.problem is None and program and self._checks.review:
            attempt = attempt.with_audits(await self._review(address, attempt))
        if attempt.problem and program and program.trial.strip():
            printed = await CodedWorld(program.source, self.context.sandbox).trial(program.trial)
            attempt = attempt.model_copy(update={"printed": clip(printed, _PRINTED_CHARS)})
        return attempt

    async def _play_routes(self, draft: Draft) -> WorldAttempt:
        request, (design, program) = self.request, draft
        # All attempts share a seed, so that a repair meets the same instances that failed.
        seed = seed_for(self._project.seed, request.address)
        found = await Auditor(self._environment(program), request.driver, seed, self._checks.shortcuts).audit(design)
        attempt = WorldAttempt(
            node=request.node, task=request.task.id, design=design.settings, program=program, audits=()
        )
        if program is None:
            return attempt.with_audits(*found.audits)
        attempt = attempt.model_copy(update={"plays": found.plays, "openings": found.openings})
        learnt = await self.memory.audit(attempt, self.context.sandbox) if found.plays else []
        tools = audit_tools(request.action_schema, found.plays) if self._checks.faithful else []
        return attempt.with_audits(*found.audits, *tools, *audit_scope(self.versions, attempt), *learnt)

    async def _screen(self, address: Address, attempt: WorldAttempt) -> WorldAttempt:
        """Draw the world's cases, and refuse it if the agent wins none or all of the first few."""
        environment, cases = self._environment(attempt.program), dict[str, Case]()
        world = await environment.materialize(attempt.design)
        wanted = self._checks.screening + self._project.training.episodes * (2 if self._checks.validation else 1)
        wanted *= 2 if self._checks.holds_out else 1
        for instance in await environment.manifest(world, 5 * wanted, seed_for(self._project.seed, address)):
            if len(cases) < wanted and (case := await environment.case(world, instance)).id not in self.request.sealed:
                cases.setdefault(case.id, case)
        if len(cases) <= SCREENING_EPISODES:
            return attempt.model_copy(update={"problem": "it has too few instances outside the gate and test pools"})
        attempt = attempt.model_copy(update={"world": world, "cases": tuple(cases.values())})
        episodes = await self._screening(address, attempt)
        if broken := [episode.reason for episode in episodes if not episode.scored]:
            raise TechnicalFailure(broken[0])
        wins = sum(episode.won for episode in episodes)
        too = {0: "hard", len(episodes): "easy"}.get(wins)
        problem = too and f"it is too {too}: the agent won {wins} of {len(episodes)} in screening"
        return attempt.model_copy(update={"screening_wins": wins, "problem": problem})

    async def _review(self, address: Address, attempt: WorldAttempt) -> Audit:
        """Ask a reviewer, who took no part in building the world, whether it needs the capability."""
        chars, images = self._project.authoring.evidence_chars // 2, self._project.images_for("reviewer")
        evidence = Evidence(await self._screening(address, attempt), chars, exact=True, images=images)
        prompt = await self.request.render("review", attempt=attempt, evidence=evidence.text)
        answer = await self.context.authors.ask(
            address, "reviewer", prompt, WorldReview.within(), images=evidence.images
        )
        answer = answer or WorldReview(reason="the reviewer gave no usable answer", needs_capability=False)
        return Audit(name="needs the capability", problem=None if answer.needs_capability else answer.reason)

    def _can_afford_repair(self) -> bool:
        return self.summary().episodes + self._checks.screening <= self._most_episodes

    async def _finish(self, address: Address) -> BuiltWorld:
        """Also keep the offered rules that hold, since there now is a sound world to test them on."""
        world = self.versions[-1]
        self.memory.outcomes.append(WorldOutcome(world, "it was trained in"))
        for offered_at, rule, faulty in self._offered_rules:
            check = partial(self.memory.check_rule, rule, faulty, self.context.sandbox)
            result = await self.context.journal.once("rule", offered_at, RuleCheck, check)
            if result.problem is None and rule not in self.memory.rules:
                self.memory.rules.append(rule)
        return BuiltWorld(self._specs(world), [], await self._screening(address, world))

    async def _screening(self, address: Address, attempt: WorldAttempt) -> list[Episode]:
        """Play the screening episodes, or return them from the journal if they were played before."""
        return await evaluate(
            self.context, address, self.request.harness, self._specs(attempt)[: self._checks.screening]
        )

    def _specs(self, attempt: WorldAttempt) -> list[EpisodeSpec]:
        environment = self._environment(attempt.program)
        return [EpisodeSpec(self.request.task, "world", case, attempt.world, environment) for case in attempt.cases]

    def _environment(self, program: WorldProgram | None) -> Playable:
        return CodedWorld(program.source, self.context.sandbox) if program else self.request.driver
