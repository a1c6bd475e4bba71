"""`trinity metrics` on a recording, and the statistics of a live trial."""

import json
import random

import pytest

import trinity
from benchmarks.production import first_claim
from tests.support import commands
from tests.support.recordings import TRIAL, call, feedback, record_trial
from trinity.harness.recording import Recorder


def test_a_trial_is_reported_as_text_json_and_a_page(tmp_path):
    record_trial(tmp_path, {"old": 0.2, "new": 0.9}, usd=0.003)
    found = json.loads(commands.trinity("metrics", tmp_path, "--json").stdout)
    [trial] = found["trials"]
    assert [each["conversations"] for each in found["harnesses"]] == [40, 40] and found["unmatchedFeedback"] == 1
    assert trial["verdict"] == "better" and 0 < trial["score"]["interval"][0] < 0.7 < trial["score"]["interval"][1]
    assert trial["usd"]["difference"] == pytest.approx(0.004) and trial["usd"]["interval"][0] > 0
    assert trial["seconds"]["interval"][0] < 0 < trial["seconds"]["interval"][1]

    commands.trinity("metrics", tmp_path, "--html", page := tmp_path / "page.html")
    for text in (commands.trinity("metrics", tmp_path).stdout, page.read_text()):
        assert "Trial at 50%: new is better than old" in text and "+70.0" in text
    assert commands.trinity("metrics", tmp_path, "--csv").returncode == 2


def test_a_harness_whose_calls_fail_is_worse_although_nobody_scores_them(tmp_path):
    record_trial(tmp_path, {"old": 1})
    recorder = Recorder(tmp_path)
    for n in range(30):
        recorder.write(call(None, conversation=str(n), harness="new", trial=TRIAL, response=None, usd=None))
    [found] = trinity.live_metrics(tmp_path).trials
    assert (found.verdict, found.failed.difference, found.score.interval, found.usd.new) == ("worse", 1, None, None)


def test_the_latest_score_counts_for_the_last_reply_that_had_its_id(tmp_path):
    recorder = Recorder(tmp_path)
    for entry in [
        feedback("a", time=3, score=0.5),
        feedback("a", time=2, score=0),
        feedback("a", time=5, score=1),
        call("a", time=4, harness="<b>"),
        call("a", time=1),
    ]:
        recorder.write(entry)
    assert [each.means["score"] for each in trinity.live_metrics(tmp_path).harnesses] == [0.5, 1]
    commands.trinity("metrics", tmp_path, "--html", page := tmp_path / "page.html")
    assert "&lt;b&gt;" in page.read_text()


def test_looking_after_every_conversation_makes_few_false_claims_and_finds_harm():
    draw = random.Random(0)
    assert sum(first_claim(draw, 0.5, 0.5, 0.5, 500) is not None for _ in range(200)) <= 10
    assert sum(first_claim(draw, 0.7, 0.5, 0.5, 500) is not None for _ in range(200)) >= 180
