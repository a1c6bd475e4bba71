"""The search protocol in whole runs, with a scripted author."""

import json
import re
from types import SimpleNamespace

import pytest

import trinity
from tests.support.author import ADDER, WORLD, Author, two_levels, world
from tests.support.projects import SEARCH, TASKS, Heard, rows, run, write_project
from tests.support.projects import trinity as command
from tests.support.reader import ANSWERED, Reader, draft, look, move, replays, search_project
from tests.support.server import ModelServer, follower, last_text, schema_of
from trinity.adapters.playable import STAND_IN
from trinity.cli.report import print_metrics
from trinity.config.loading import load_project
from trinity.core.errors import BadInput, LimitReached
from trinity.core.statistics import cases_needed
from trinity.harness.export import write_export
from trinity.ledger.run import WHOLE_RUN
from trinity.reports.metrics import measure
from trinity.reports.page import page_of
from trinity.stages.pipeline.estimate import estimate
from trinity.stages.pipeline.exports import export_of
from trinity.stages.pipeline.protocols import protocol_of
from trinity.stages.train.proposers.author import DRAFT_TURNS

TRAINING = WHOLE_RUN[:4]
#: It is right only where the first term is even.
HALF = ADDER.replace("return found and", "return found and int(found[1]) % 2 == 0 and").replace('",', '" or None,')
#: It prints the tag of every case that a script is given.
EVERYTHING = "import re\nprint(*sorted({*re.findall('#[0-9]+', str([episodes, solved, sources]))}))"
ASKER = draft("def run(inputs, carry):\n    return inputs['ask']('Work it out.'), None", id="asker", inputs=["ask"])
ENDLESS = draft(
    "def run(inputs, carry):\n"
    "    while inputs['ask']('Work it out.') != '(answered)':\n        pass\n    return 'x', None",
    id="endless",
    inputs=["ask"],
)


def worker(body):
    """An actor that can add, but only when a module asks it in words."""
    if schema_of(body) is None:
        return f"It is {sum(map(int, re.search(r'([0-9]+) [+] ([0-9]+)', last_text(body)).groups()))}."
    return follower(body)


def tags(found):
    return set(re.findall(r"#(\d+)", str(found)))


def delivered(out):
    return [each.harness for each in measure([out]).runs[0].search.deliveries]


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """A run whose author uses every tool, fixes a draft, and then revises its module. Tests must not change it."""
    folder = tmp_path_factory.mktemp("searched")
    author = Reader(
        look(1, python=EVERYTHING),
        move("try", modules=[draft("def run(inputs, carry):\n    return 1 / 0")]),
        move("try", modules=[draft(HALF)]),
        move(modules=[draft(HALF)], starters=[{"id": "similar_examples", "parameters": '{"most": 200}'}]),
        look(python=EVERYTHING),
        move(base="1", modules=[draft()], remove=["similar_examples"], prompt_edits=[{"old": "Mine", "new": "<b>Own"}]),
    )
    with ModelServer(author) as server:
        project = search_project(folder / "p", server.url, driver=ANSWERED, agent={"system_prompt": "Mine."})
        return SimpleNamespace(run=run(project, folder / "run"), prompts=author.prompts, requests=server.requests)


def test_one_proposal_revises_removes_and_rewords_and_the_gain_is_claimed(searched):
    [measured] = measure([searched.run]).runs
    assert measured.search.candidates[1].summary == "revise adder, remove similar_examples, add system prompt"
    assert delivered(searched.run) == ["system prompt + adder"]
    assert (measured.overall.verdict, measured.overall.trained, measured.unproven) == ("better", 1, False)
    assert replays(searched.run)


def test_the_author_reads_the_agent_tries_its_draft_and_learns_how_candidates_did(searched):
    opening, looked, crashed, tried, later, *_ = searched.prompts
    assert 'own system prompt: "Mine."' in opening and "Episode 1, " in looked
    assert "ZeroDivisionError" in crashed and re.search(r"it fixes [1-9]\d* and breaks 0", tried)
    assert re.search(r"Candidate 1 \(from 0\).* points over its parent", later)
    assert tags(later.partition("# Fresh episodes")[2]) - tags(opening)


def test_no_gate_or_test_case_reaches_the_author_its_tools_or_a_modules_examples(searched):
    def played(pools):
        return tags(rows(searched.run, f"SELECT trajectory->'$[0].observation' FROM episodes WHERE pool IN ({pools})"))

    secret, read = played("'gate', 'test'"), tags(searched.prompts)
    notes = rows(searched.run, "SELECT trajectory->'$[0].observation', trajectory->'$[0].decision' FROM episodes")
    shown = tags([note for _, note in notes])
    assert len(secret) > 20 and len(read) > 12 and len(shown) == 20 and not secret & (read | shown)
    assert not any(tags(seen) & tags(note) for seen, note in notes)
    early = rows(searched.run, "SELECT text FROM prompts WHERE address NOT LIKE 'route/%'")
    assert not played("'test'") & tags(early)


def test_good_changes_of_two_lines_are_merged(server, tmp_path):
    def adds(name, sums):
        source = f"{ADDER.replace('def run', 'def add')}\ndef run(inputs, carry):\n    said, _ = add(inputs, carry)\n"
        return move(
            modules=[
                draft(
                    f"{source}    return said if int(said.split()[-1].strip('.')) % 5 in {sums} else None, None",
                    id=name,
                )
            ]
        )

    server.policy = Reader(adds("low", (0, 1)), adds("high", (2, 3, 4)))
    out = run(search_project(tmp_path / "p", server.url, training={"max_episodes": 200}), tmp_path / "run", TRAINING)
    assert rows(out, "SELECT count(*) FROM candidates WHERE origin = 'merge'") == [(1,)]
    assert sorted(delivered(out)[0].split(" + ")) == ["high", "low"]


def test_nothing_is_merged_into_a_leader_that_has_lost_nothing(server, tmp_path):
    server.policy = Reader(move(modules=[draft(HALF, id="half")]), move(modules=[draft()]))
    out = run(search_project(tmp_path / "p", server.url, training={"max_episodes": 200}), tmp_path / "run", TRAINING)
    assert delivered(out) == ["adder"]
    assert rows(out, "SELECT origin, count(*) FROM candidates GROUP BY 1") == [("proposal", 2)]


def test_a_single_task_needs_no_analyst(searched):
    assert rows(searched.run, "SELECT count(*) FROM calls WHERE stage = 'analyse'") == [(0,)]


def test_the_budget_of_episodes_holds(searched):
    [(played,)] = rows(searched.run, "SELECT count(*) FROM episodes WHERE stage <> 'route'")
    assert 20 < played <= 80


def test_the_reports_show_the_candidates_as_text(searched, capsys):
    print_metrics([searched.run])
    assert re.search(r"Candidates.*revise adder.*Learnt.*system prompt \+ adder", capsys.readouterr().out, re.DOTALL)
    page = page_of([searched.run])
    assert ">&lt;b&gt;Own." in page and "<b>Own" not in page and "in training after" in page


def test_an_export_with_a_prompt_examples_and_an_ask_sends_what_its_run_sent(server, tmp_path):
    examples = [{"id": "similar_examples", "parameters": ""}]
    server.policy = Reader(move(system_prompt="Own.", modules=[ASKER | {"id": "z"}], starters=examples), actor=worker)
    project = search_project(tmp_path / "p", server.url, driver=ANSWERED, training={"max_episodes": 30})
    out = run(project, tmp_path / "run")
    write_export(export_of(out), tmp_path / "export")
    tested = "SELECT trajectory->0 FROM episodes WHERE pool = 'test' AND harness <> 'bare' ORDER BY address LIMIT 1"
    step, in_run = json.loads(rows(out, tested)[0][0]), set(server.bodies)
    server.bodies.clear()
    with trinity.load(tmp_path / "export", {"provider": "openai", "model": "m", "base_url": server.url}) as agent:
        assert agent.start("sums").act(step["observation"]["text"], step["action_schema"]) == step["decision"]["action"]
    assert len(server.bodies) == 2 and set(server.bodies) <= in_run and b"Similar cases" in server.bodies[1]


def test_a_modules_ask_is_capped_resumed_replayed_and_matched_by_the_equal_tokens_arm(server, tmp_path):
    def project(**limits):
        evaluation = {"instances": 12, "arms": ["equal-tokens"]}
        return search_project(tmp_path / "p", server.url, training=SEARCH, evaluation=evaluation, limits=limits)

    server.policy, out = Reader(move(modules=[ASKER]), actor=worker), tmp_path / "run"
    run(project(), out, TRAINING)
    cap = len(server.requests) + 19
    with pytest.raises(LimitReached):
        run(project(max_calls=cap), out)
    asked = "SELECT count(*) FROM calls WHERE stage = 'route' AND reply LIKE 'It is %'"
    assert len(server.requests) == cap and rows(out, asked) != [(0,)]
    run(project(), out)
    assert rows(out, "SELECT count(*), count(DISTINCT address) FROM calls") == [(len(server.requests),) * 2]
    assert rows(out, asked) == [(12,)]
    tokens = {arm.name: arm.tokens for arm in measure([out]).arms}
    assert tokens == {"bare": 110, "routed": 220, "bare at equal tokens": 220}
    server.requests.clear()
    assert replays(out) and not server.requests


def test_a_module_that_asks_without_end_is_stopped_and_loses(server, tmp_path):

    # It ends in the dry run, so that it gets as far as the real actor.
    sly = ENDLESS | {"source": ENDLESS["source"].replace("(answered)", STAND_IN)}
    server.policy = author = Reader(move(modules=[ENDLESS]), move(modules=[sly]), actor=worker)
    out = run(search_project(tmp_path / "p", server.url, training=SEARCH), tmp_path / "run", TRAINING)
    assert "may ask the actor 8 times a step" in author.prompts[1]
    [(outcome, reason, calls)] = rows(
        out, "SELECT DISTINCT outcome, reason, calls FROM episodes WHERE harness <> 'bare'"
    )
    assert (outcome, calls) == ("lost", 8) and "endless was stopped" in reason
    assert delivered(out) == ["bare"]


def test_a_change_that_memorises_cases_is_never_played(server, tmp_path):
    def author(body):
        if "looks" not in schema_of(body)["properties"]:
            return follower(body)
        cards = re.findall(r"Card #\d+: What is \d+ . \d+", body["messages"][1]["content"])
        return json.dumps(move(system_prompt="\n".join(cards)))

    server.policy = author
    out = run(search_project(tmp_path / "p", server.url, training={"max_proposals": 1}), tmp_path / "run", TRAINING)
    [(problem, episodes)] = rows(out, "SELECT problem, episodes FROM candidates")
    assert re.match(r"it quotes \d practice cases", problem) and episodes == 0


def test_an_author_cannot_read_beyond_its_tokens(server, tmp_path):
    server.policy = author = Reader(*[look(python="print('x' * 8000)")] * 8)
    project = search_project(tmp_path / "p", server.url, authoring={"reading_tokens": 4000})
    run(project, tmp_path / "run", TRAINING)
    assert "your reading is used up" in author.prompts[1] and max(map(len, author.prompts)) < 4 * 4000 + 200


def test_a_small_author_picks_starters_and_a_child_inherits_without_paying_again(server, tmp_path):
    server.policy = two_levels()
    tasks = [TASKS[0], TASKS[0] | {"id": "more", "options": {"kind": "sum", "top": 500}}, TASKS[2]]
    project = search_project(
        tmp_path / "p", server.url, tasks=tasks, authoring={"code": False}, training={"max_episodes": 120}
    )
    [measured] = measure([out := run(project, tmp_path / "run")]).runs
    assert [(each.trained, each.harness) for each in measured.scores] == [(1, "calculator")] * 3
    assert rows(out, "SELECT count(*) FROM candidates WHERE summary LIKE '%calculator%' OR origin = 'inherit'") == [
        (1,)
    ]
    assert rows(out, "SELECT count(*) FROM calls WHERE stage = 'route' AND role = 'author' AND task <> 'big sums'") == [
        (0,)
    ]
    assert replays(out)


def test_a_world_is_built_when_asked_for_and_its_losses_reach_the_author(server, tmp_path):
    creator, reader = Author(), Reader(move(modules=[draft()]))
    server.policy = lambda body: (reader if "looks" in schema_of(body)["properties"] else creator)(body)
    project = search_project(tmp_path / "p", server.url, training={"worlds_first": True, "world_attempts": 2})
    out = run(project, tmp_path / "run", TRAINING)
    assert rows(out, "SELECT name FROM worlds WHERE passed") == [("drill",)] and "Drill:" in reader.prompts[0]
    assert delivered(out) == ["adder"]
    assert all('as a schema: {"type":"integer"' in creator.asked[mark][0] for mark in ("axes", "trial"))
    assert rows(out, "SELECT screening_wins FROM worlds") == [(4,)]


def test_a_coded_world_asks_the_environment_model_once_for_each_question(server, tmp_path):
    asking = WORLD.replace('"text": "Over."', '"text": ask(f"Thank for {action}.") + ask("And part.")')
    creator, reader = Author(trial=lambda _: world(asking)), Reader()

    def policy(body):
        if schema_of(body) is None:
            return "Thanks." if "Thank" in last_text(body) else " Bye."
        return (reader if "looks" in schema_of(body)["properties"] else creator)(body)

    server.policy = policy
    project = search_project(tmp_path / "p", server.url, training={"worlds_first": True, "world_attempts": 1})
    out = run(project, tmp_path / "run", TRAINING)
    [(episodes,)] = rows(out, "SELECT count(*) FROM episodes WHERE pool = 'world'")
    assert rows(out, "SELECT count(*) FROM calls WHERE role = 'environment'") == [(2 * episodes,)]
    assert '"Thanks. Bye."' in reader.prompts[0] and replays(out)


def test_an_export_races_first_in_a_new_search(searched, server, tmp_path):
    write_export(export_of(searched.run), tmp_path / "export")
    server.policy = Reader()
    out = run(
        search_project(tmp_path / "p", server.url, training={"start_from": "../export"}), tmp_path / "run", TRAINING
    )
    assert rows(out, "SELECT origin FROM candidates") == [("inherit",)] and delivered(out) == ["system prompt + adder"]


def test_a_search_that_meets_the_cap_is_finished_with_its_best_so_far(server, tmp_path):
    server.policy = Reader(move(modules=[draft(HALF)]), *(move(system_prompt=f"Try {n}.") for n in range(30)))
    project = search_project(tmp_path / "p", server.url, training={"max_episodes": 400}, limits={"max_calls": 120})
    with pytest.raises(LimitReached):
        run(project, out := tmp_path / "run")
    run(project, out, finish=True)
    assert "adder" in delivered(out)[0] and len(server.requests) <= 120 and replays(out)


def test_without_a_budget_of_episodes_a_search_fits_under_the_cap(server, tmp_path):
    server.policy = Reader(*(move(system_prompt=f"Try {n}.") for n in range(30)))
    project = search_project(tmp_path / "p", server.url, limits={"max_calls": 120})
    (project / "trinity.toml").write_text((project / "trinity.toml").read_text().replace('"max_episodes" = 80, ', ""))
    assert measure([run(project, tmp_path / "run")]).overall and 70 < len(server.requests) <= 120


def test_a_sealed_search_goes_on_with_more_budget_and_pays_for_no_episode_twice(server, tmp_path):
    def project(episodes, **limits):
        return search_project(tmp_path / "p", server.url, training={"max_episodes": episodes}, limits=limits)

    server.policy = Reader(move(modules=[draft(HALF)]))
    first = measure([out := run(project(50), tmp_path / "run")])
    server.policy, heard = Reader(move(base="1", modules=[draft()])), Heard()
    with pytest.raises(LimitReached):
        run(project(120, max_calls=len(server.requests) + 26), out)
    assert measure([out]).overall is None
    second = measure([run(project(120), out, progress=heard)])
    assert first.overall.trained < second.overall.trained == 1 and second.overall.base == first.overall.base
    assert any("looked at before" in text for text in second.warnings)
    assert rows(out, "SELECT count(*), count(DISTINCT address) FROM calls") == [(len(server.requests),) * 2]
    assert measure([out / "earlier-1"]).overall == first.overall and replays(out)
    server.requests.clear()
    run(project(120), out)
    assert not server.requests and not (out / "earlier-2").exists()


def test_a_gain_too_small_to_prove_is_delivered_and_called_unproven(server, tmp_path, capsys):
    server.policy = Reader(move(modules=[draft(HALF)]))
    tasks = [TASKS[0] | {"split": {"practice": 20, "gate": 20, "test": 4}}]
    project = search_project(tmp_path / "p", server.url, tasks=tasks, training=SEARCH, exploration={"episodes": 10})
    print_metrics([out := run(project, tmp_path / "run")])
    assert re.search("The gain is not proven: .*\n.* delivered but unproven", capsys.readouterr().out)
    assert export_of(out).routed("sums")[0].harness.label == "adder"


OWN = SEARCH | {"proposer": "./mine.py:propose"}
PROPOSER = """
import pathlib

def propose(harness, episodes):
    with pathlib.Path(__file__).with_name("asked").open("a") as log:
        print(episodes[0]["score"], episodes[0]["steps"][0]["observation"]["text"], file=log)
    return harness.model_copy(update={"system_prompt": "Add up."})
"""


def test_the_users_proposer_is_raced_and_never_asked_twice(server, tmp_path):
    def actor(body):
        terms = re.search(r"(\d+) \+ (\d+)", last_text(body)).groups()
        return json.dumps({"answer": sum(map(int, terms))}) if "Add up." in str(body) else follower(body)

    server.policy = actor
    project = search_project(tmp_path / "p", server.url, training=OWN)
    (project / "mine.py").write_text(PROPOSER)
    out = run(project, tmp_path / "run")
    asked = (project / "asked").read_text()
    assert asked.startswith("0.0 Card #") and measure([out]).overall.trained == 1
    assert rows(out, "SELECT DISTINCT role FROM calls") == [("actor",)]
    assert replays(out) and (project / "asked").read_text() == asked


@pytest.mark.parametrize(
    ("source", "message", "spends"),
    [
        ("import nothing_there", "does not load", False),
        (
            "def propose(harness, episodes): return 'text'",
            "must return a trinity.Harness or None, and gave a str",
            True,
        ),
        ("def propose(harness, episodes): return harness.model_copy(update={'prompt': ''})", "raised .*prompt", True),
    ],
)
def test_a_broken_proposer_is_named_and_the_run_goes_on_once_it_is_fixed(server, tmp_path, source, message, spends):
    project = search_project(tmp_path / "p", server.url, training=OWN)
    (project / "mine.py").write_text(source)
    with pytest.raises(BadInput, match=message):
        run(project, tmp_path / "run")
    assert bool(server.requests) == spends
    (project / "mine.py").write_text("def propose(harness, episodes): return None")
    assert delivered(run(project, tmp_path / "run", TRAINING)) == ["bare"]


def test_doctor_brackets_a_searchs_calls_and_says_what_a_gain_needs(searched):
    said = command("doctor", searched.run.with_name("p"), "--gain", "3").stdout.replace(",", "")
    low, high = map(int, re.search(r"about (\d+) to (\d+) calls", said).groups())
    assert low <= len(searched.requests) <= high
    assert re.search(rf"\b3 points +{cases_needed(0.03, 1)} ", said)


@pytest.mark.parametrize(("episodes", "turns"), [(20, DRAFT_TURNS), (500, 1)])
def test_the_estimate_brackets_a_search_that_its_drafts_end(server, tmp_path, episodes, turns):
    def author(body):
        if "looks" not in schema_of(body)["properties"]:
            return follower(body)
        turn = sum(message["role"] == "user" for message in body["messages"])
        return json.dumps(look(1) if turn < turns else move(modules=[draft()]))

    server.policy = author
    training = {"max_episodes": episodes, "drafts": 3, "budget_price": 5}
    project = search_project(tmp_path / "p", server.url, training=training)
    out, (loaded, _) = run(project, tmp_path / "run"), load_project(project)
    low, high = (protocol_of(loaded).workload(loaded, end) for end in (False, True))
    [(written,)] = rows(out, "SELECT count(*) FROM calls WHERE stage = 'train' AND role = 'author'")
    assert low.written <= written == 3 * turns <= high.written
    assert estimate(loaded, {}, high=False).calls <= len(server.requests) <= estimate(loaded, {}, high=True).calls


@pytest.mark.parametrize(
    ("training", "message"),
    [
        ({"protocol": "search", "gate_pairs": 9}, "gate_pairs has no effect"),
        ({"iterations": 2, "max_episodes": 9}, 'max_episodes needs protocol = "search"'),
    ],
)
def test_a_setting_of_another_protocol_is_refused(server, tmp_path, training, message):
    with pytest.raises(BadInput, match=message):
        run(write_project(tmp_path / "p", server.url, training=training), tmp_path / "run")


def test_a_draft_is_not_refined_when_that_is_not_worth_its_price(server, tmp_path):
    server.policy = author = Reader(*[move(modules=[draft(HALF)])] * 4)
    training = {"max_episodes": 80, "drafts": 2, "budget_price": 40}
    out = run(search_project(tmp_path / "p", server.url, training=training), tmp_path / "run", TRAINING)
    [delivery] = measure([out]).runs[0].search.deliveries
    assert (delivery.harness, len(author.prompts)) == ("adder", 2) and "to pay" in delivery.ending and replays(out)
    assert rows(out, "SELECT problem FROM candidates ORDER BY number") == [(None,), ("it is the same as candidate 1",)]


def test_a_vote_of_a_model_that_always_replies_the_same_is_taken_out_of_a_winning_draft(server, tmp_path):
    server.policy = Reader(move(modules=[draft()], starters=[{"id": "vote", "parameters": ""}]))
    out = run(search_project(tmp_path / "p", server.url, training={"max_episodes": 120}), tmp_path / "run", TRAINING)
    assert delivered(out) == ["adder"]


def test_finishing_counts_the_episodes_of_the_batch_that_the_cap_cut_short(server, tmp_path):
    server.policy = Reader(move(modules=[draft()]))
    training = {"max_episodes": 400, "max_proposals": 1}
    project = search_project(tmp_path / "p", server.url, training=training, limits={"max_calls": 62})
    with pytest.raises(LimitReached):
        run(project, out := tmp_path / "run")
    assert rows(out, "SELECT count(*) FROM candidates") == [(0,)]
    run(project, out, finish=True)
    assert delivered(out) == ["adder"] and replays(out)
