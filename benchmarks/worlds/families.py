"""The families of task. A seed draws the 30 training cases, and all seeds of a family have the same test cases."""

import json
import random
from pathlib import Path

import tomli_w

from benchmarks.worlds import pictures

ACTOR = "HuggingFaceTB/SmolVLM-256M-Instruct"
TRAINING_CASES, TEST_CASES = 30, 30
FAMILIES = {
    "circles": (pictures.circles, "How many circles are in the picture?"),
    "bars": (pictures.bars, "Counting from 1 on the left, which bar is the tallest?"),
}


def write_project(folder: Path, family: str, seed: int, *, worlds: bool) -> None:
    """Training has its default settings, but that one arm may build no world."""
    folder.mkdir(parents=True, exist_ok=True)
    (draw, question), cases = FAMILIES[family], []
    for part, count, drawn_by in (("train", TRAINING_CASES, seed), ("test", TEST_CASES, "test")):
        chance = random.Random(f"{family} {drawn_by}")
        for _ in range(count):
            image, answer = draw(chance, for_test=part == "test")
            image.save(folder / (name := f"{len(cases)}.png"))
            cases.append({"question": question, "answer": answer, "image": name, "split": part})
    (folder / "cases.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases), "utf-8")
    options = {"path": "cases.jsonl", "images": "image", "scorer": "number"}
    project = {
        "seed": seed,
        "models": {
            "actor": {"provider": "local", "model": ACTOR},
            "author": {"provider": "mailbox", "folder": "../author"},
            "reviewer": {"provider": "mailbox", "folder": f"../../reviewer-{family}"},
        },
        "roles": {name: name for name in ("actor", "author", "reviewer")},
        "agent": {"max_tokens": 16},
        "training": {} if worlds else {"world_attempts": 0},
        "evaluation": {"instances": TEST_CASES},
        "tasks": [{"id": family, "split": "split", "driver": "dataset", "options": options, "action_budget": 1}],
    }
    (folder / "trinity.toml").write_text(tomli_w.dumps(project), "utf-8")
