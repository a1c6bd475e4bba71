"""Runs in every released format still open. Never make these archives anew; add one for a new version.

`run-v1.tar.xz` is `examples/small`. Its replies are model-written, by SmolLM2-360M-Instruct.
"""

import shutil
from pathlib import Path

from tests.support.projects import rows
from trinity.ledger.run import verified
from trinity.reports.metrics import measure
from trinity.reports.page.page import page_of
from trinity.stages.exports import export_of
from trinity.stages.pipeline import output_of


def test_a_version_1_run_verifies_reports_and_hands_on_every_stage(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("formats") / "run-v1.tar.xz", tmp_path, filter="data")
    assert [output_of(name, stage).version for name, stage in verified(tmp_path).items()] == [1] * 5
    metrics = measure([tmp_path])
    assert (metrics.model_usage.calls, round(metrics.overall.gain, 2), metrics.overall.verdict) == (88, 0.79, "better")
    assert rows(tmp_path, "SELECT module, kept FROM gates") == [("calculator", True)]
    assert export_of(tmp_path).routed("sums")[0].name == "calculator" and "+79 points" in page_of([tmp_path])
