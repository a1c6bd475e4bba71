"""`trinity serve` on a free port, and launching its forms."""

import base64
import contextlib
import os
import re
import signal
import subprocess

import httpx2

from tests.support.processes import wait_until
from tests.support.projects import command

#: How long a browser waits, in milliseconds.
PATIENCE = 90_000


@contextlib.contextmanager
def serving(folder, *arguments, **variables):
    """Its process, with `url` added."""
    log, environment = folder / "serve.log", os.environ | {"MARK": str(folder)} | variables
    with (
        log.open("w") as file,
        subprocess.Popen(
            command("serve", *arguments), cwd=folder, env=environment, stdout=file, stderr=file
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


def api_of(url, password=None):
    headers = {"authorization": f"Basic {base64.b64encode(password.encode()).decode()}"} if password else {}
    return httpx2.Client(base_url=f"{url}/api", timeout=90, headers=headers)


def launch_by_api(api, name, **parameters):
    deployment = api.get(f"/deployments/name/trinity/{name}").json()["id"]
    return api.post(f"/deployments/{deployment}/create_flow_run", json={"parameters": parameters}).json()["id"]


def ending(api, launched):
    def state():
        return api.get(f"/flow_runs/{launched}").json()["state"]

    wait_until(lambda: state()["type"] in ("COMPLETED", "FAILED", "CANCELLED", "CRASHED"), 300, every=0.5)
    return state()


def launch(page, url, name, **fields):
    """Launch a form as a user does, from the list of deployments. Returns the launch's id."""
    page.set_default_timeout(PATIENCE)
    page.goto(f"{url}/v2/deployments")
    page.get_by_role("link", name=name, exact=True).click()
    fill_in(page, **fields)
    return submit(page)


def fill_in(page, **fields):
    """Open the form of the deployment whose page is open, and type into it."""
    page.get_by_role("button", name="Run", exact=True).first.click()
    page.get_by_text("Custom run").click()
    for field, value in fields.items():
        box = page.locator("[name=name]") if field == "name" else page.get_by_role("textbox", name=field, exact=True)
        box.fill(value)


def submit(page, meanwhile=lambda: None):
    with page.expect_request(re.compile("create_flow_run")) as sent:
        page.get_by_role("button", name="Submit").click()
    meanwhile()
    response = sent.value.response()
    assert response.status == 201, response.text()
    return response.json()["id"]
