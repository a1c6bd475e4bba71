"""`trinity serve`, through its UI in Chromium and through its API."""

import collections
import json
import os
import re
import threading

import httpx2
import pytest
from playwright.sync_api import expect
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.browser import CHROMIUM, browser_page
from tests.support.processes import marked, wait_until
from tests.support.projects import RESULTS, TASKS, run, trinity, write_project
from tests.support.server import follower
from tests.support.serving import PATIENCE, api_of, ending, launch, launch_by_api, serving
from trinity.reports.metrics import measure

HOSTILE = "<img src=x onerror=alert(1)> [a](http://b.example) `c` {d}"
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
expect.set_options(timeout=PATIENCE)


@needs_chromium
def test_in_the_ui_a_form_launches_a_stage_whose_artifacts_can_be_read_and_other_origins_are_refused(server, tmp_path):
    write_project(tmp_path / "p", server.url, tasks=[TASKS[0] | {"id": HOSTILE}])
    run(tmp_path / "p", tmp_path / "first", ["discover", "explore"])
    with serving(tmp_path, "p", "--port", "0") as served, browser_page() as page, api_of(served.url) as api:
        launched = launch(page, served.url, "analyse", **{"out": "second", "source (Optional)": "first"})
        assert ending(api, launched)["type"] == "COMPLETED"
        page.goto(f"{served.url}/v2/runs/flow-run/{launched}")
        expect(page.get_by_role("main").get_by_text("Completed").first).to_be_visible()
        expect(page.get_by_text("The run's folder is second")).to_be_visible()
        expect(page.get_by_text(re.compile(r"analyse 2/2, so far \d+ calls"))).to_be_visible()

        artifacts = {each["key"]: each["id"] for each in api.post("/artifacts/filter").json()}
        page.goto(f"{served.url}/v2/artifacts/artifact/{artifacts['spend']}")
        expect(page.get_by_role("row", name=re.compile(rf"total \S+ {len(server.requests)} "))).to_be_visible()
        page.goto(f"{served.url}/v2/artifacts/artifact/{artifacts['tree']}")
        expect(page.get_by_text(HOSTILE, exact=True).first).to_be_visible()
        assert page.get_by_test_id("markdown-display").locator("img, a").count() == 0

        for headers in ({"origin": "http://other.example"}, {"origin": "null"}, {"host": "rebound.example"}):
            assert api.post("/deployments/filter", headers=headers).status_code == 403
        with pytest.raises(InvalidStatus, match="403"):
            connect(f"ws{served.url[4:]}/api/events/out", origin="http://other.example", proxy=None)
    assert served.returncode == 0 and "Traceback" not in (tmp_path / "serve.log").read_text()
    wait_until(lambda: not marked(tmp_path, ""))


@needs_chromium
def test_cancel_in_the_ui_stops_every_child_and_the_same_form_resumes(reference, server, tmp_path):
    reached, cancelled = threading.Event(), threading.Event()

    def policy(body):
        if len(server.requests) >= 40:
            reached.set()
            cancelled.wait(200)
        return follower(body)

    server.policy = policy
    write_project(tmp_path / "p", server.url)
    with serving(tmp_path, "p", "--port", "0") as served, browser_page() as page, api_of(served.url) as api:
        idle, launched = set(marked(tmp_path, "")), launch(page, served.url, "run")
        assert reached.wait(200)
        page.goto(f"{served.url}/v2/runs/flow-run/{launched}")
        page.get_by_role("button", name="Open menu").first.click()
        page.get_by_role("menuitem", name="Cancel").click()
        page.get_by_role("button", name="Cancel Flow Run").click()
        wait_until(lambda: "Stopping once" in (tmp_path / "serve.log").read_text())
        cancelled.set()
        assert ending(api, launched)["type"] == "CANCELLED"
        wait_until(lambda: set(marked(tmp_path, "")) <= idle)
        assert measure([tmp_path / "p/run"]).model_usage.unknown_calls == 0

        assert ending(api, launch(page, served.url, "run"))["type"] == "COMPLETED"
        scores = next(each for each in api.post("/artifacts/filter").json() if each["key"] == "scores")
        assert "The trained agent is better" in scores["data"]
        assert {each["state_type"] for each in api.post("/flow_runs/filter").json()} == {"CANCELLED", "COMPLETED"}
    assert all((tmp_path / "p/run" / file).read_text() == (reference.run / file).read_text() for file in RESULTS)
    sent, needed = (collections.Counter(map(json.dumps, each.requests)) for each in (server, reference))
    assert sent == needed


def test_an_existing_server_with_a_password_gets_the_forms_and_a_mistake_is_one_message(finished, tmp_path):
    password, other = "a long enough one", tmp_path / "other"
    other.mkdir()
    with serving(tmp_path, "--port", "0", TRINITY_PASSWORD=password) as first:
        assert httpx2.post(f"{first.url}/api/deployments/filter").status_code == 401
        theirs = {"PREFECT_API_URL": f"{first.url}/api", "PREFECT_HOME": str(other)}
        refused = trinity("serve", env=os.environ | theirs)
        assert refused.returncode == 1 and "PREFECT_API_AUTH_STRING" in refused.stderr
        with serving(other, PREFECT_API_AUTH_STRING=password, **theirs), api_of(first.url, password) as api:
            good = launch_by_api(api, "metrics", run=str(finished))
            bad = launch_by_api(api, "explore", project=str(tmp_path / "nowhere"), out=str(tmp_path / "run"))
            assert ending(api, good)["type"] == "COMPLETED"
            assert {each["key"] for each in api.post("/artifacts/filter").json()} >= {"tree", "scores", "spend"}
            assert ending(api, bad)["type"] == "FAILED" and "nowhere" in ending(api, bad)["message"]
            assert not re.search(f"Traceback|{password}", api.post("/logs/filter").text)


@pytest.mark.parametrize(("password", "said"), [("", "set the variable TRINITY_PASSWORD"), ("short", "at least 12")])
def test_listening_beyond_loopback_needs_a_password(tmp_path, password, said):
    result = trinity("serve", "--host", "0.0.0.0", cwd=tmp_path, env=os.environ | {"TRINITY_PASSWORD": password})
    assert result.returncode == 2 and said in result.stderr and not [*tmp_path.iterdir()]
