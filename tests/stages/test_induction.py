import json

from tests.support.author import Author, coding_project, in_turn
from tests.support.projects import TASKS, rows, run
from trinity.reports.metrics import measure
from trinity.stages.pipeline.stages import WHOLE_RUN


def catalogue(*names):
    return {"capabilities": [{"name": name, "definition": f"To {name}."} for name in names]}


def analyse(server, tmp_path, **answers):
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
    project = coding_project(tmp_path / "p", server.url, tasks=TASKS, authoring={"proposers": 3, "review_rounds": 2})
    run(project, tmp_path / "run", WHOLE_RUN[:3])
    return json.loads((tmp_path / "run/analyse/capability-tree.json").read_text()), server.policy.asked


def test_a_judge_merges_the_proposers_and_four_reviews_pass_it(server, tmp_path):
    analysis, asked = analyse(server, tmp_path)
    *proposers, judge = asked["capabilities"]
    assert len(set(proposers)) == 3 and "- early:" in judge and "- late:" in judge
    assert [review["subject"] for review in analysis["reviews"]] == [
        "definitions",
        "evidence",
        "assignments",
        "coverage",
    ]
    assert [behaviour["capability"] for behaviour in analysis["behaviours"]] == ["merged", "merged"]
    assert rows(tmp_path / "run", "SELECT DISTINCT role FROM calls WHERE address LIKE '%/review=%'") == [("reviewer",)]


def test_an_objection_goes_to_the_judge_and_the_new_catalogue_is_reviewed_again(server, tmp_path):
    def objections(text):
        return {"objections": ["Too wide."] if "Review the definitions" in text and "merged" in text else []}

    analysis, asked = analyse(server, tmp_path, objections=objections)
    assert "Too wide." in asked["capabilities"][-1] and len(analysis["reviews"]) == 8
    assert [node["id"] for node in analysis["nodes"]] == ["root", "root>add", "root>divine"]
    assert not any("review" in warning for warning in measure([tmp_path / "run"]).warnings)


def test_an_objection_that_outlasts_the_rounds_is_a_warning(server, tmp_path):
    analyse(server, tmp_path, objections=lambda text: {"objections": ["No."] * ("Review the coverage" in text)})
    assert any("open in these reviews: coverage." in warning for warning in measure([tmp_path / "run"]).warnings)
