"""An author that is given a pool of models."""

import json
import re

from tests.support.projects import run
from tests.support.reader import Reader, draft, move, replays, search_project
from tests.support.server import ModelServer
from trinity.ledger.run import WHOLE_RUN
from trinity.stages.pipeline.exports import export_of

CHOOSER = draft("def run(inputs, carry):\n    return 'big', None", hook="choose")


def adds_if_big(body):
    terms = re.search(r"(\d+) \+ (\d+)", str(body["messages"])).groups()
    return json.dumps({"answer": sum(map(int, terms)) + (body["model"] != "big-1")})


def test_the_author_is_told_each_members_record_and_price_and_may_choose_one(tmp_path):
    undeclared, declared = move(modules=[CHOOSER]), move(modules=[CHOOSER | {"models": ["big"]}])
    author = Reader(move("try", model="big"), undeclared, declared, actor=adds_if_big)
    with ModelServer(author) as server:
        models = {
            name: {"model": f"openai:{name}-1", "base_url": server.url, "usd_per_mtok": {"input": rate, "output": 0}}
            for name, rate in [("own", 1), ("big", 10)]
        }
        tables = {"models": models, "roles": {"actor": "own"}, "training": {"drafts": 1, "max_proposals": 1}}
        out = run(search_project(tmp_path / "p", server.url, **tables), tmp_path / "run", WHOLE_RUN[:4])
    assert '"(own)": scored 0.00 on 20 cases, at $0.1 for 1,000 cases' in author.prompts[0]
    assert '"big": scored 1.00 on 20 cases, at $1 for 1,000 cases' in author.prompts[0]
    assert 'named the model "big", which is not among its models' in author.prompts[2]
    assert export_of(out).members == {"big": {"provider": "openai", "model": "big-1"}} and replays(out)
