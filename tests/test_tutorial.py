"""The tutorial's commands and program work in the order shown, and print what it shows, apart from the figures."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.commands import command, trinity
from tests.support.server import follower, last_text, schema_of

ROOT = Path(__file__).parents[1]
ADDRESS = "http://127.0.0.1:4300/v1"
#: A scripted model stands in for the embedded one, under its name. Like it, it writes no code.
STAND_IN = """
[models.default]
provider = "openai"
model = "HuggingFaceTB/SmolLM2-360M-Instruct"
base_url = "{}"
usd_per_mtok = {{ input = 0, output = 0 }}

[authoring]
code = false
"""


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def cashier(body):
    """As actor it is right only after a note. As author it takes the last module on offer, and not the best."""
    if not (schema := schema_of(body)):
        notes = re.findall(r"Note: .* = (\d+)", last_text(body))
        return f"The total is {notes[-1] if notes else 1} cents."
    offered = schema["properties"].get("module", {}).get("enum")
    return follower(body).replace(f'"{offered[0]}"', f'"{offered[-1]}"') if offered else follower(body)


def without_figures(text):
    return " ".join(re.sub(r"[-+]?\d[\d,.]*", "N", text).split())


def test_the_tutorial_leads_from_an_agent_to_a_served_gain(server, tmp_path):
    server.policy, here, printed = cashier, tmp_path, ""
    page = "docs/tutorial.md"
    for program, *words in map(shlex.split, "".join(blocks(page, "sh")).splitlines()):
        if program == "cd":
            here /= words[0]
            # One episode at a time, since each further worker process would import the agent's SDK again.
            settings = (here / "trinity.toml").read_text().replace("[limits]", "[limits]\nconcurrency = 1")
            (here / "trinity.toml").write_text(settings + STAND_IN.format(server.url))
        elif program == "trinity" and words[0] == "proxy":
            break
        elif program == "trinity":
            done = trinity(*words, cwd=here)
            assert done.returncode == 0, (words, done.stderr)
            printed += done.stderr + done.stdout

    agent, score, asking = blocks(page, "python")
    assert all(each in (here / "agent.py").read_text() for each in (agent, score))
    with subprocess.Popen(command(*words, "--port", 0), cwd=here, stdout=subprocess.PIPE, text=True) as proxy:
        try:
            serving = proxy.stdout.readline() + proxy.stdout.readline()
            asking = asking.replace(ADDRESS, re.search(r"http\S+", serving)[0])
            answer = subprocess.check_output([sys.executable, "-c", asking], cwd=here, text=True)
        finally:
            proxy.terminate()

    *outputs, shown_answer = blocks(page, "text")
    assert "2565" in answer and "2565" in shown_answer
    shown = "".join(outputs + blocks("README.md", "text")).splitlines()
    assert [line for line in shown if without_figures(line) not in without_figures(printed + serving)] == []
