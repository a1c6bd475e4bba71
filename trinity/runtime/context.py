"""What a stage is given to work with."""

from collections.abc import Sequence
from typing import TypeVar

from trinity.core.data import legible
from trinity.core.errors import TechnicalFailure
from trinity.core.messages import Message
from trinity.core.model import Address, Complete, Reply, Request, Role
from trinity.core.notices import Notice, NoticePart
from trinity.core.text import clip
from trinity.ledger.budget import Budget
from trinity.ledger.journal import Journal
from trinity.ledger.records.warnings import StoredWarning
from trinity.models.structured import ReplyFormat, UnusableReply, ask_for, author_request
from trinity.runtime.calls import Calls, with_lasting_failures
from trinity.runtime.host import Host
from trinity.runtime.player import Player
from trinity.runtime.stage_models import StageModels
from trinity.runtime.watchdog import Watchdog
from trinity.sandbox.cells import Sandbox

T = TypeVar("T")
_SAID_CHARS = 200


class Authors:
    def __init__(self, model: Complete, journal: Journal, watchdog: Watchdog, max_tokens: int) -> None:
        self._model, self._journal = with_lasting_failures(journal, model), journal
        self._watchdog, self._max_tokens = watchdog, max_tokens

    async def ask(
        self,
        address: Address,
        role: Role,
        prompt: str,
        wanted: ReplyFormat[T],
        *,
        images: Sequence[str | bytes] = (),
        earlier: Sequence[Message] = (),
        purpose: str | None = None,
        may_miss: bool = False,
    ) -> T | None:
        """Ask after the `earlier` messages, and return the answer or None. Raises Halted when too many get none.

        `images` may be hashes. Give a `purpose` to requests that the stage is useless without, however well others
        are answered. With `may_miss`, a whole reply that misses its schema is a result and no fault of the set-up.
        """
        address, asks = address.at(role=role), 0

        async def complete(request: Request) -> Reply:
            nonlocal asks
            return await self._model(request.at(address.at(ask=(asks := asks + 1)), role))

        async def record(unusable: UnusableReply) -> None:
            await self._journal.record("unusable", address.at(ask=asks), {"problem": str(unusable)})

        pictures = (self._journal.artifacts.get(each) if isinstance(each, str) else each for each in images)
        first = author_request(prompt, self._max_tokens, pictures)
        first = first.model_copy(update={"messages": (*earlier, *first.messages)})
        kinds = [f"{role}, asked to {purpose},", role] if purpose else [role]
        with self._watchdog.watching(address, kinds) as watched:
            try:
                return await ask_for(wanted, complete, first, record)
            except TechnicalFailure as failure:
                watched.problem = str(failure)
            except UnusableReply as unusable:
                said = f" (it said {legible(clip(text, _SAID_CHARS))})" if (text := unusable.reply.text) else ""
                watched.problem = None if may_miss and unusable.reply.stop == "end" else f"{unusable}{said}"
        return None


class Context:
    """One stage's view of the run. Recording, retries and the cap are behind `models`."""

    def __init__(self, stage: str, host: Host, journal: Journal, budget: Budget, *, finish: bool = False) -> None:
        self.address = Address(stage)
        self.project, self.environments = host.project, host.environments
        self.sandbox: Sandbox = host.remote or host.sandbox
        self.progress, self.tracker = host.progress, host.tracker
        self.journal, self.budget = journal, budget
        #: The user asked to stop training and test what was kept.
        self.finish = finish
        self.readers, self.own_proposer = host.readers, host.own_proposer
        self.calls = Calls(journal, budget, self.progress, self.project.limits.concurrency)
        self.models = StageModels(host, self.calls)
        executor = host.remote or host.play_here
        self.player = Player(self.project, journal, self.models.complete, budget, self.environments, executor)
        self.watchdog = Watchdog(journal, budget, awake=not (finish or journal.replaying))
        self.authors = Authors(self.models.complete, journal, self.watchdog, self.project.authoring.max_tokens)

    async def warn(self, address: Address, *parts: NoticePart | Notice) -> None:
        """Tell the user now, and again in `metrics`."""
        self.progress.warn(notice := Notice(*parts))
        await self.journal.record("warning", address, StoredWarning.of(notice).as_json())
