"""From a topic to metrics with the embedded model, on the installed packages' documentation, through each back end.

    python -m benchmarks.discover runs/discover folder searxng anthropic

For the last two, the documents are served as HTML on loopback. The search services are the tests' scripted servers,
which rank the same documents; the one for Anthropic's tool fails once and pauses every turn. Those two runs train
nothing, and take a very small test.
"""

import json
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import tomli_w
from markdown_it import MarkdownIt

from tests.support.commands import real_command
from tests.support.server import ModelServer
from tests.support.site import Site
from tests.support.web_search import query_of, result, turn, use
from trinity.config.variables import DEFAULT_MODELS
from trinity.stages.discover.documents.passages import PassageIndex, passages_of


def publish(site, documents):
    """Gives a function from a query to URLs."""
    texts = {}
    for file in sorted(documents.rglob("*.md")):
        page = MarkdownIt().enable("table").render(text := file.read_text())
        path = f"/{file.relative_to(documents).with_suffix('.html')}"
        texts[site.serve(path, f"<!doctype html><html><body><main>{page}</main></body></html>", "text/html")] = text

    def find(query):
        index = PassageIndex()  # For each query, since it belongs to one thread.
        for url, text in texts.items():
            index.add(passages_of(url, url, text, 1000))
        return index.sources(query, 5)

    return find


def web_search(find):
    errors = ["unavailable"]

    def answer(body):
        if errors:
            raise turn(use(query_of(body)), result(errors.pop()))
        if len(body["messages"]) == 1:
            raise turn(use(query_of(body)), stop="pause_turn")
        raise turn(result(find(query_of(body))), searches=1)

    return answer


def measure(folder, backend):
    subprocess.check_output(real_command("init", folder, "--template", "discover"))
    table = tomllib.loads((file := folder / "trinity.toml").read_text())
    with Site() as site, ModelServer() as searcher:
        site.search_with(find := publish(site, folder / "documents"))
        searcher.policy = web_search(find)
        if backend != "folder":
            table["discover"] |= {"search": backend, "allow_private": [site.host], "fetch_delay": 0}
            table |= {"training": {"iterations": 0}, "exploration": {"episodes": 1}, "evaluation": {"instances": 2}}
        if backend == "searxng":
            table["discover"]["url"] = site.url
        if backend == "anthropic":
            web = {"provider": "anthropic", "model": "scripted", "base_url": searcher.url}
            table["models"] = {"small": {"provider": "local", "model": DEFAULT_MODELS["local"]}, "web": web}
            table["roles"] = {"actor": "small", "searcher": "web"}
        file.write_text(tomli_w.dumps(table))
        began = time.monotonic()
        subprocess.run(real_command("run", folder, "--out", folder / "run"), check=True, stdout=sys.stderr)
    metrics = json.loads(subprocess.check_output(real_command("metrics", folder / "run", "--json")))
    minutes = round((time.monotonic() - began) / 60, 1)
    return metrics["runs"][0]["discovery"] | {"overall": metrics["overall"], "minutes": minutes}


if __name__ == "__main__":
    for name in sys.argv[2:]:
        print(name, json.dumps(measure(Path(sys.argv[1]) / name, name)), flush=True)
