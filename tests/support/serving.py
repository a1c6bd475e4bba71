"""`trinity serve` on a free port, and launching its forms."""

import base64
import contextlib
import os
import re
import signal
import subprocess

import httpx2

from tests.support.commands import real_command
from tests.support.processes import wait_until

#: How long a browser waits, in milliseconds.
PATIENCE = 90_000


@contextlib.contextmanager
def serving(folder, *arguments, **variables):
    """Its process, with `url` added."""
    log, environment = folder / "serve.log", os.environ | {"MARK": str(folder)} | variables
    with (
        log.open("w") as file,
        subprocess.Popen(
            real_command("serve", *arguments), cwd=folder, env=environment, stdout=file, stderr=file
        ) as process,
    ):
        try:
            wait_until(lambda: "Launch from" in log.read_text() or process.poll() is not None, 200)
            assert process.poll() is None, log.read_text()
            process.url = next(iter(re.findall(r"Launch from (http://[^/]+)", log.read_text())), None)
            yield process
        finally:
            process.send_signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()


class ServerApi(httpx2.Client):
    def __init__(self, url, password):
        headers = {"authorization": f"Basic {base64.b64encode(password.encode()).decode()}"}
        super().__init__(base_url=f"{url}/api", timeout=90, headers=headers)

    def deployment(self, form):
        return self.get(f"/deployments/name/trinity/{form}").json()["id"]

    def launch(self, form, **fields):
        route = f"/deployments/{self.deployment(form)}/create_flow_run"
        return self.post(route, json={"parameters": fields}).json()["id"]

    def state(self, launched):
        return self.get(f"/flow_runs/{launched}").json()["state"]

    def ending(self, launched):
        wait_until(lambda: self.state(launched)["type"] in ("COMPLETED", "FAILED", "CANCELLED", "CRASHED"), 300, 0.5)
        return self.state(launched)

    def running(self):
        """The ids of the running flows, by name."""
        found = self.post("/flow_runs/filter", json={"flow_runs": {"state": {"type": {"any_": ["RUNNING"]}}}}).json()
        return {each["name"]: each["id"] for each in found}


def fill_in(page, **fields):
    """Open the form of the deployment whose page is open, and type into it."""
    page.get_by_role("button", name="Run", exact=True).first.click()
    page.get_by_text("Custom run").click()
    for field, value in fields.items():
        box = page.locator("[name=name]") if field == "name" else page.get_by_role("textbox", name=field, exact=True)
        box.fill(value)


def submit(page):
    with page.expect_request(re.compile("create_flow_run")) as sent:
        page.get_by_role("button", name="Submit").click()
    response = sent.value.response()
    assert response.status == 201, response.text()
    return response.json()["id"]


def choose(page, url, launched, item, button):
    """Choose an item from the menu of a launch's page, and confirm it."""
    page.goto(f"{url}/v2/runs/flow-run/{launched}")
    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name=item).click()
    with page.expect_response(lambda response: response.url.endswith(("/set_state", "/resume"))):
        page.get_by_role("button", name=button).click()
    page.goto("about:blank")
