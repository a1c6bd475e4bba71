"""What a flow leaves in the UI about its run: the artifacts, and the HTML report."""

import asyncio
from pathlib import Path

from prefect.artifacts import acreate_markdown_artifact
from prefect.runtime import flow_run

from trinity.core.files import write_atomically
from trinity.flows.report_pages import PREFIX, page_file
from trinity.flows.wording import FormWording
from trinity.reports.diagnosis import diagnose
from trinity.reports.markdown import documents_of
from trinity.reports.metrics import metrics_of
from trinity.reports.page.page import page_of
from trinity.reports.tables import claim
from trinity.reports.verified import verified_runs

_DESCRIPTIONS = {
    "tree": "The capabilities that the tasks need.",
    "scores": "The verdict, and what to do next.",
    "teams": "Each member, and the team's test.",
    "spend": "Calls and dollars by stage.",
}


async def publish(run: Path) -> None:
    """Publish the capability tree, the scores and the spend as artifacts of the running flow."""
    for key, text in (await asyncio.to_thread(documents_of, run, FormWording())).items():
        await acreate_markdown_artifact(text, key=key, description=_DESCRIPTIONS.get(key))


async def publish_page(run: Path) -> str | None:
    """Save the HTML report for the server to give out. Returns its path there, or None if the server is not ours."""
    if (file := page_file(str(flow_run.id))) is None:
        return None
    await asyncio.to_thread(lambda: write_atomically(file, page_of([run], "form").encode()))
    path = f"{PREFIX}{flow_run.id}"
    text = (
        f"# [Open the full report]({path})\n\nIt shows what changed, the scores and the episodes, as they were when "
        "this launch ended. If the browser asks, give the server's password with any user name."
    )
    await acreate_markdown_artifact(text, key="report", description="A link to the full HTML report.")
    return path


def closing_of(run: Path) -> list[str]:
    """Return the lines with which a launch's log ends: the verdict, its cause and the next steps, if there are any."""
    with verified_runs([run]) as [source]:
        metrics = metrics_of([source])
        diagnosis = diagnose(source, metrics, "form")
    if diagnosis is None:
        return [f"{claim(test)}." for test in metrics.runs[0].teams]
    return [] if diagnosis.outcome == "unfinished" else diagnosis.lines()
