"""The test's episodes as data for the viewer, in pieces that it parses only when they are asked for."""

import base64
import itertools
import re
from dataclasses import dataclass
from typing import Any

from trinity.core.data import legible
from trinity.core.driver import media_type
from trinity.core.text import clip
from trinity.harness.module import BARE
from trinity.ledger.reader import Reader
from trinity.reports.sources import Source

#: Beyond these, a page would be too heavy to open. The ledger has everything.
TEXT_CHARS, IMAGE_BYTES = 4000, 30 << 20


@dataclass(frozen=True)
class Viewer:
    #: For each task its matched pairs, each with the bare and the trained episode of the first trial.
    tasks: dict[str, list[list[Any]]]
    #: Data URLs, by hash.
    images: dict[str, str]


def viewer_of(source: Source) -> Viewer | None:
    if source.test is None:
        return None
    with Reader.open(source.test.folder) as ledger:
        played = {
            (each["task"], each["case"]["id"], each["harness"]): each
            for each in ledger.payloads("episode")
            if each["pool"] == "test" and not re.search("/(arm|trial)=", each["address"])
        }
        arms = _trained_arms(source, played)
        tasks = {
            task.task: [
                [_episode(played[task.task, pair.case, arm]) for arm in (BARE, arms[task.task])] for pair in task.pairs
            ]
            for task in source.results.tasks
        }
        return Viewer(tasks, _images(ledger, tasks))


def _trained_arms(source: Source, played: dict[tuple[str, str, str], Any]) -> dict[str, str]:
    """Return each task's trained harness hash. If the results lack it, it is the only one played besides bare."""
    other = {task: harness for task, _, harness in played if harness != BARE}
    return {task.task: task.played or other.get(task.task, BARE) for task in source.results.tasks}


def _episode(episode: Any) -> dict[str, Any]:
    steps = [
        _seen(step["observation"])
        | {
            "notes": [
                [note["module"], note["text"]]
                for note in (each for kind in ("notes", "vetoes", "edits") for each in step["decision"].get(kind, ()))
            ],
            "action": step["decision"]["problem"] or clip(legible(step["decision"]["action"]), TEXT_CHARS),
            "feedback": clip(step["feedback"] or "", TEXT_CHARS),
        }
        for step in episode["steps"]
    ]
    last = [_seen(episode["last"])] if episode["last"] else []
    scored = f", with the score {episode['score']:g}" if "grade" in episode and episode["score"] is not None else ""
    return {"won": episode["outcome"] == "won", "reason": episode["reason"] + scored, "steps": steps + last}


def _seen(observation: Any) -> dict[str, Any]:
    data = "" if observation["data"] is None else f"\n{legible(observation['data'])}"
    return {"text": clip(observation["text"] + data, TEXT_CHARS), "images": observation["images"]}


def _images(ledger: Reader, tasks: dict[str, list[list[Any]]]) -> dict[str, str]:
    """Return data URLs for as many images as fit, starting with the first pairs of every task."""
    places = sorted((place, task) for task, pairs in tasks.items() for place in range(len(pairs)))
    named = (step["images"] for place, task in places for episode in tasks[task][place] for step in episode["steps"])
    wanted = dict.fromkeys(name for names in named for name in names)
    sizes = {each["hash"]: each["bytes"] for each in ledger.payloads("artifact")} if wanted else {}
    totals = itertools.accumulate(sizes[name] for name in wanted)
    fitting = {name for name, total in zip(wanted, totals, strict=True) if total <= IMAGE_BYTES}
    stored = ledger.artifacts() if fitting else ()
    return {
        name: f"data:{media_type(image)};base64,{base64.b64encode(image).decode()}"
        for name, image in stored
        if name in fitting
    }
