"""What a stage is given to work with."""

from trinity.core.model import Address
from trinity.core.notices import Notice, NoticePart
from trinity.ledger.budget import Budget
from trinity.ledger.journal import Journal
from trinity.ledger.records.warnings import StoredWarning
from trinity.runtime.authors import Authors
from trinity.runtime.calls import Calls
from trinity.runtime.host import Host
from trinity.runtime.player import Player
from trinity.runtime.roles import StageModels
from trinity.runtime.watchdog import Watchdog
from trinity.sandbox.cells import Sandbox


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
