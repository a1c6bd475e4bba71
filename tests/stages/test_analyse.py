from tests.support.author import Author, coding_project, in_turn
from tests.support.one_stage import in_stage, practice
from tests.support.projects import TASKS
from trinity.ledger.records.episodes import Exploration
from trinity.stages.analyse import Effort, analyse


def catalogue(*names):
    return {"capabilities": [{"name": name, "definition": f"To {name}."} for name in names]}


def analysed(server, tmp_path, **answers):
    def capabilities(text):
        if "You are the judge" not in text:
            return catalogue("early" if text.index("in sums") < text.index("in riddles") else "late")
        return catalogue("add", "divine") if "Reviewers object" in text else catalogue("merged")

    server.policy = Author(
        behaviours=in_turn({"behaviours": [{"step": "1.1", "mistake": "It guesses."}]}),
        capabilities=capabilities,
        capability=lambda text: {"capability": "add" if "In sums" in text else "divine"},
        **answers,
    )

    async def work(context):
        episodes = [each for task in context.project.cohort("train") for each in await practice(context, task, 2)]
        analysis = (await analyse(Effort(), context, Exploration(episodes=episodes))).as_json()
        return analysis, server.policy.asked, [*map(str, context.progress.warnings)]

    roles = {"actor": "server", "reviewer": "critic"}
    models = {name: {"provider": "openai", "model": name, "base_url": server.url} for name in roles.values()}
    authoring = {"proposers": 3, "review_rounds": 2}
    project = coding_project(tmp_path / "p", server.url, tasks=TASKS, authoring=authoring, models=models, roles=roles)
    return in_stage(project, work)


def test_a_judge_merges_the_proposers_and_four_reviews_pass_it(server, tmp_path):
    analysis, asked, warnings = analysed(server, tmp_path)
    *proposers, judge = asked["capabilities"]
    assert len(set(proposers)) == 3 and "- early:" in judge and "- late:" in judge
    assert [review["subject"] for review in analysis["reviews"]] == [
        "definitions",
        "evidence",
        "assignments",
        "coverage",
    ]
    assert [behaviour["capability"] for behaviour in analysis["behaviours"]] == ["merged", "merged"]
    assert {body["model"] for body in server.requests if "objections" in str(body["response_format"])} == {"critic"}
    assert not warnings


def test_an_objection_goes_to_the_judge_and_the_new_catalogue_is_reviewed_again(server, tmp_path):
    def objections(text):
        return {"objections": ["Too wide."] if "Review the definitions" in text and "merged" in text else []}

    analysis, asked, warnings = analysed(server, tmp_path, objections=objections)
    assert "Too wide." in asked["capabilities"][-1] and len(analysis["reviews"]) == 8
    assert [node["id"] for node in analysis["nodes"]] == ["root", "root>add", "root>divine"]
    assert not warnings


def test_an_objection_that_outlasts_the_rounds_is_a_warning(server, tmp_path):
    *_, warnings = analysed(
        server, tmp_path, objections=lambda text: {"objections": ["No."] * ("the coverage" in text)}
    )
    assert any("open in these reviews: coverage." in warning for warning in warnings)
