"""What the Prefect UI shows of a launch: its log and advice, a card for each stage, the spend and the reports."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urljoin
from uuid import UUID

from prefect import get_run_logger
from prefect.artifacts import acreate_markdown_artifact, acreate_progress_artifact, aupdate_progress_artifact
from prefect.client.orchestration import get_client
from prefect.runtime import flow_run
from prefect.settings import get_current_settings

from trinity.core.files import write_atomically
from trinity.core.notices import Command, Notice, Placeholder, PythonWording, Resource
from trinity.core.progress import Progress
from trinity.core.text import counted, dollars, printable, spend_so_far
from trinity.flows.server import REPORTS_PATH, REPORTS_VARIABLE
from trinity.reports.diagnosis import diagnose
from trinity.reports.markdown import documents_of
from trinity.reports.metrics import metrics_of
from trinity.reports.page import page_of
from trinity.reports.verified import verified_runs
from trinity.reports.words import team_claim

#: For each command that has a form: the fields that its arguments fill, and those that its options fill.
_FORMS = {
    "run": (("project",), ("out", "finish")),
    "discover": (("project",), ("out",)),
    "explore": (("project",), ("out", "source", "cohort")),
    "analyse": (("project",), ("out", "source")),
    "train": (("project",), ("out", "source")),
    "route": (("project",), ("out", "source", "plan")),
    "evaluate": (("export", "project"), ("out",)),
    "metrics": (("run",), ()),
}


class FormWording(PythonWording):
    at_hand: tuple[Resource, ...] = ("folder", "project", "ui")
    again = "launch the same form"

    def command(self, command: Command) -> str:
        """Name the form and how to fill it in. A command that no form can give is said to need a terminal."""
        arguments, options = _FORMS.get(command.command, ((), ()))
        if not arguments or not command.options.keys() <= {*options}:
            return super().command(command)
        settings = []
        for field, value in [*zip(arguments, command.arguments, strict=False), *command.options.items()]:
            if value is True:
                settings.append(f"with `{field}` on")
            elif text := value.meaning if isinstance(value, Placeholder) else str(value):
                settings.append(f"`{field}`: {text}")
        return f"the `{command.command}` form" + (f" ({', '.join(settings)})" if settings else "")


for_forms = FormWording().of


_REFRESH_SECONDS, _BAR_CHARS = 5, 16
_TAG_SUFFIX = " spent"
_AFTER_PROFILE = "No team is tested yet. Next: launch the `team` form with the `stage` coordinator or conductor."
_ARTIFACT_DESCRIPTIONS = {
    "tree": "The capabilities that the tasks need.",
    "scores": "The verdict, and what to do next.",
    "teams": "Each member, and the team's test.",
    "spend": "Calls and dollars by stage.",
}


@dataclass
class _Bar:
    stage: str
    total: int
    #: The run's spend when this stage last worked.
    spend: str
    done: int = 0
    artifact: UUID | None = None
    #: The card as the UI has it.
    drawn: str = ""

    async def draw(self) -> None:
        """A card shows its artifact's description and not its value, so the bar is drawn as text."""
        percent = min(100 * self.done // self.total, 100) if self.total else 100
        bar = ("\N{FULL BLOCK}" * (percent * _BAR_CHARS // 100)).ljust(_BAR_CHARS, "\N{LIGHT SHADE}")
        card = f"`{bar}` **{percent}%**\n\n{self.done} of {self.total} done\n\nSo far {self.spend}"
        if self.artifact is None:
            self.artifact = await acreate_progress_artifact(percent, key=self.stage, description=card)
        elif card != self.drawn:
            await aupdate_progress_artifact(self.artifact, percent, description=card)
        self.drawn = card


class FlowProgress(Progress):
    """Collects progress as it is reported. While `shown`, it sends what has changed to the UI every few seconds."""

    def __init__(self) -> None:
        self._log = get_run_logger()
        self._bars: list[_Bar] = []
        self._spend = spend_so_far(0, 0)
        self._logged = self._status_line()
        self._tag = self._shown_tag = ""

    def begin(self, stage: str, total: int) -> None:
        self._log_status()
        self._bars.append(_Bar(stage, total, self._spend))

    def advance(self) -> None:
        self._bars[-1].done += 1

    def spent(self, calls: int, usd: float | None, *, at_least: bool = False) -> None:
        self._spend = spend_so_far(calls, usd, at_least=at_least)
        self._tag = (counted(calls, "call") if usd is None else dollars(usd) + "+" * at_least) + _TAG_SUFFIX
        if self._bars:
            self._bars[-1].spend = self._spend

    def say(self, text: str | Notice) -> None:
        self._log.info("%s", printable(for_forms(text)))

    def warn(self, text: str | Notice) -> None:
        self._log.warning("%s", printable(for_forms(text)))

    @contextlib.asynccontextmanager
    async def shown(self) -> AsyncIterator[None]:
        ended = asyncio.Event()

        # It is not cancelled, since a card that was cut off while being created would be created twice.
        async def keep_refreshing() -> None:
            while not ended.is_set():
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(ended.wait(), _REFRESH_SECONDS)
                await self._refresh()

        refreshing = asyncio.create_task(keep_refreshing())
        try:
            yield
        finally:
            ended.set()
            await refreshing
            await self._refresh()

    async def _refresh(self) -> None:
        self._log_status()
        with contextlib.suppress(Exception):  # The run goes on while its server is away.
            if (tag := self._tag) != self._shown_tag:
                others = [each for each in flow_run.tags if not each.endswith(_TAG_SUFFIX)]
                async with get_client() as client:
                    await client.update_flow_run(flow_run.id, tags=[tag, *others])
                self._shown_tag = tag
            for bar in self._bars:
                await bar.draw()

    def _status_line(self) -> str:
        if not self._bars:
            return f"So far {self._spend}"
        return f"{self._bars[-1].stage} {self._bars[-1].done}/{self._bars[-1].total}, so far {self._spend}"

    def _log_status(self) -> None:
        """Log the status if the stage has moved or the spend has. One piece of work may take thousands of calls."""
        if (line := self._status_line()) != self._logged:
            self._logged = line
            self.say(line)


async def publish_artifacts(run: Path) -> None:
    """Publish the capability tree, the scores and the spend as artifacts of the current flow."""
    for key, text in (await asyncio.to_thread(documents_of, run, FormWording())).items():
        await acreate_markdown_artifact(text, key=key, description=_ARTIFACT_DESCRIPTIONS.get(key))


async def publish_report(run: Path) -> str | None:
    """Publish the artifacts and the HTML report, and end the log with the verdict. Returns it with the next step."""
    await publish_artifacts(run)
    if folder := os.environ.get(REPORTS_VARIABLE):
        file, link = Path(folder, f"{flow_run.id}.html"), f"{REPORTS_PATH}{flow_run.id}"
        await asyncio.to_thread(lambda: write_atomically(file, page_of([run], "form").encode()))
        get_run_logger().info("The full report: %s", urljoin(get_current_settings().ui_url or "", link))
    summary, lines = await asyncio.to_thread(_closing_words, run)
    if lines:
        get_run_logger().info("%s", printable("\n\n".join(lines)))
    return printable(summary) or None


def _closing_words(run: Path) -> tuple[str, list[str]]:
    """How the run stands and what to do next: in short for the launch's state, and in full for its log."""
    with verified_runs([run]) as [source]:
        metrics = metrics_of([source])
        diagnosis = diagnose(source, metrics, "form")
    if diagnosis is None:
        claims = [f"{team_claim(test)}." for test in metrics.runs[0].teams]
        return " ".join(claims) or _AFTER_PROFILE * ("profile" in source.stages), claims
    step = diagnosis.steps[0]
    return f"{diagnosis.verdict} Next: {step.title[0].lower()}{step.title[1:]}. {step.how}", diagnosis.lines()
