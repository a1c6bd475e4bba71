"""Halting a stage whose models keep failing, before it pays for a meaningless result."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from trinity.core.data import JsonObject
from trinity.core.errors import FIX_AND_GO_ON, TrinityError
from trinity.core.model import CUT_OFF, REFUSED, Address
from trinity.core.notices import Notice
from trinity.core.text import counted
from trinity.ledger.budget import Budget
from trinity.ledger.journal import Journal
from trinity.ledger.records import StoredWarning
from trinity.ledger.records.episodes import Episode

_FAILED_REQUESTS, _UNFINISHED_EPISODES = 3, 16
_AUTHOR_REMEDY = "You may change its model and [authoring]; what else was paid for is kept."
_ACTOR_REMEDY = (
    "Until exploration is sealed you may change its model and [agent], such as max_tokens or thinking_tokens."
)
_AGENT_REMEDY = (
    "Its client must use llm.base_url and llm.api_key; set them on one that is made at import. Any cache of replies "
    "must be off."
)


class Halted(TrinityError):
    """The stage was halted. Running the command again restarts it, and repeats the requests that got no answer."""

    def __init__(self, problem: str | Notice, remedy: str = "") -> None:
        super().__init__(problem, FIX_AND_GO_ON, remedy and f" {remedy}")
        self.problem = Notice(problem)


@dataclass
class AuthorRequest:
    """One request to an author, with its retry."""

    address: Address
    #: Why it got no usable answer.
    problem: str | None = None


@dataclass
class _Failures:
    """The recent outcomes of one kind of request."""

    pending: int = 0
    answered: bool = False
    #: Requests that overlapped in time. They are judged together, since failures come back sooner than answers.
    wave: list[AuthorRequest] = field(default_factory=list)
    #: The failed requests since the last wave that had an answer.
    failures: list[AuthorRequest] = field(default_factory=list)


class Watchdog:
    def __init__(self, journal: Journal, budget: Budget, *, awake: bool) -> None:
        """It halts nothing unless it is `awake`, which it is not in a replay or under `--finish`."""
        self._journal, self._budget, self.awake = journal, budget, awake
        self._records: dict[str, _Failures] = defaultdict(_Failures)
        self._unanswered: list[AuthorRequest] = []
        self._unfinished: list[Episode] = []
        self._actor_works = False

    @contextlib.contextmanager
    def watching(self, address: Address, kinds: Sequence[str]) -> Iterator[AuthorRequest]:
        """Track one request to an author, counting it under each of `kinds`. Raises Halted."""
        question, records = AuthorRequest(address), [self._records[kind] for kind in kinds]
        for record in records:
            record.pending += 1
        try:
            yield question
        finally:
            for record in records:
                record.pending -= 1
        self._unanswered += [question] if question.problem else []
        for kind, record in zip(kinds, records, strict=True):
            record.wave.append(question)
            record.answered |= question.problem is None
            if not record.pending:
                wave, record.wave = record.wave, []
                record.failures = record.failures + wave if all(each.problem for each in wave) else []
                if len(record.failures) >= _FAILED_REQUESTS:
                    self._halt_for_author(kind)

    def played(self, episode: Episode) -> None:
        """Track an episode of an exploration or a test. Raises Halted."""
        if episode.problem in (CUT_OFF, REFUSED) or episode.rejected or episode.fault:
            self._unfinished.append(episode)
        else:
            self._actor_works |= episode.scored
        # Rejections come back sooner than other episodes, so they do not count towards an early halt.
        if not self._actor_works and sum(not each.rejected for each in self._unfinished) >= _UNFINISHED_EPISODES:
            self._halt_for_actor()

    def require_answers(self) -> None:
        """Raise Halted if the actor, or any kind of request to an author, has had nothing but failures."""
        for kind, record in self._records.items():
            if record.failures and not record.answered:
                self._halt_for_author(kind)
        if self._unfinished and not self._actor_works:
            self._halt_for_actor()

    async def record(self, address: Address, halted: Halted) -> None:
        """Record the halt, with the replies and episodes that a resume must not reuse."""
        asks = tuple(f"{question.address}/ask=" for question in self._unanswered)
        actor_failed = bool(self._unfinished) and not self._actor_works

        def is_blamed(kind: str, event: Any) -> bool:
            if kind == "reply":
                return event["address"].startswith(asks) or (actor_failed and event["reply"]["stop"] != "end")
            return actor_failed or event.get("outcome") == "failed"

        events = self._journal.entries("episode", "rejected", "reply")
        blamed = sorted((kind, event["address"]) for kind, event in events if is_blamed(kind, event))
        halt: JsonObject = {**StoredWarning.of(halted.problem).as_json(), "blamed": [[*key] for key in blamed]}
        await self._journal.record("halt", address, halt)

    def _halt_for_author(self, kind: str) -> None:
        failures = self._records[kind].failures
        asked = counted(len(failures), "request") + " in a row" * (len(failures) > 1)
        self._halt(Halted(f"The {kind} gave no usable answer to {asked}: {failures[-1].problem}.", _AUTHOR_REMEDY))

    def _halt_for_actor(self) -> None:
        played = counted(len(self._unfinished), "episode")
        if (last := self._unfinished[-1]).fault:
            self._halt(Halted(f"The agent worked in none of its {played}: {last.reason.rstrip('.')}.", _AGENT_REMEDY))
        else:
            self._halt(Halted(f"The actor finished none of its {played}: {last.problem}.", _ACTOR_REMEDY))

    def _halt(self, halted: Halted) -> None:
        if self.awake:
            raise self._budget.stop(halted)
