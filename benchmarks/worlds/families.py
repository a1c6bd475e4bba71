"""The families of task, each with 30 real training cases. A seed draws the training and the test cases."""

import csv
import json
import random
import shutil
from pathlib import Path

import tomli_w

from benchmarks.worlds import desk, shapes

TRAINING_CASES = 30
TEXT_ACTOR, VISION_ACTOR = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"


def _messages(data, chance, tested, intents=None):
    """Banking77's messages with their intents and parts: training ones from its train file, and test ones from test."""
    for part, count in (("train", TRAINING_CASES), ("test", tested)):
        with (data / f"banking77/{part}.csv").open(encoding="utf-8", newline="") as lines:
            rows = {row["text"].strip(): row["category"] for row in csv.DictReader(lines)}
        rows = [(text, intent, part) for text, intent in rows.items() if intents is None or intent in intents]
        yield from chance.sample(rows, count)


def intents(data, folder, chance):
    with (data / "banking77/test.csv").open(encoding="utf-8", newline="") as lines:
        labels = sorted({row["category"] for row in csv.DictReader(lines)})
    rows = _messages(data, chance, 200)
    cases = [{"question": text, "answer": intent, "choices": labels, "split": part} for text, intent, part in rows]
    task = {"driver": "dataset", "options": {"path": "cases.jsonl", "choices": "choices"}, "action_budget": 1}
    return cases, task, {"system_prompt": "A bank's customer sends a message. Name its intent.", "max_tokens": 40}


def service_desk(data, folder, chance):
    shutil.copy(desk.__file__, folder)
    rows = [*_messages(data, chance, 100, desk.POLICY)]
    cases = [desk.case_of(text, intent, chance) | {"split": part} for text, intent, part in rows]
    task = {"driver": "./desk.py:Desk", "options": {"path": "cases.jsonl"}, "action_budget": 3}
    return cases, task, {"system_prompt": desk.PROMPT, "max_tokens": 48}


def circles(data, folder, chance):
    cases = []
    for number, part in enumerate(["train"] * TRAINING_CASES + ["test"] * 50):
        image, count = shapes.picture(chance, for_test=part == "test")
        image.save(folder / f"{number}.png")
        cases.append({"question": shapes.QUESTION, "answer": count, "image": f"{number}.png", "split": part})
    options = {"path": "cases.jsonl", "images": "image", "scorer": "number"}
    return cases, {"driver": "dataset", "options": options, "action_budget": 1}, {"max_tokens": 16}


#: Each with its actor, and the budget of episodes and proposals of the arm with worlds.
FAMILIES = {
    "intents": (intents, TEXT_ACTOR, 300, 3),
    "desk": (service_desk, TEXT_ACTOR, 200, 3),
    "circles": (circles, VISION_ACTOR, 150, 3),
}


def write_project(data: Path, folder: Path, family: str, seed: int, *, worlds: bool) -> None:
    make, actor, episodes, proposals = FAMILIES[family]
    folder.mkdir(parents=True, exist_ok=True)
    cases, task, agent = make(data, folder, random.Random(f"{family} {seed}"))
    (folder / "cases.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases), "utf-8")
    # What the arm without worlds saves goes to one more proposal, and then to as much more search as makes it even.
    training = {"max_proposals": proposals + (not worlds)} | ({"worlds": "cases"} if worlds else {"world_attempts": 0})
    project = {
        "seed": seed,
        "models": {
            "actor": {"provider": "local", "model": actor},
            "author": {"provider": "mailbox", "folder": "mailbox"},
            "reviewer": {"provider": "mailbox", "folder": f"../../reviewer-{family}"},
        },
        "roles": {name: name for name in ("actor", "author", "reviewer")},
        "agent": agent,
        "limits": {"max_calls": 20_000},
        "authoring": {"images": 20 if family == "circles" else 4},
        "training": training | {"max_episodes": episodes},
        "evaluation": {"instances": len(cases) - TRAINING_CASES},
        "tasks": [{"id": family, "split": "split"} | task],
    }
    (folder / "trinity.toml").write_text(tomli_w.dumps(project), "utf-8")
