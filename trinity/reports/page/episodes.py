"""Episodes as data for the page's script: the test's, in pieces that it parses only when asked, and the worlds'."""

import base64
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any
from urllib.parse import unquote

from trinity.config.project import Project
from trinity.core.data import legible
from trinity.core.driver import media_type
from trinity.core.text import clip, one_line
from trinity.harness.export import baseline_of
from trinity.harness.module import Harness
from trinity.ledger.reader import Reader, reading
from trinity.ledger.records.results import TaskResult, VersionResults
from trinity.reports.page.changes import delivered
from trinity.reports.verified import VerifiedRun

#: Beyond these, a page would be too heavy to open. The ledger has everything.
_TEXT_CHARS, _IMAGE_BYTES = 4000, 30 << 20
_LABEL_CHARS = 120
#: How many of a world's episodes are shown, each beside a real one.
_SAMPLES = 3
#: How an episode ends when the agent has given its answer.
_ANSWERED = ("the agent returned", "the environment ended it")


@dataclass(frozen=True)
class Viewer:
    #: For each task its cases, to list and filter: the id, both arms' values, a label, the groups that a loss
    #: falls in, and the modules that spoke.
    index: dict[str, list[list[Any]]]
    #: In the same order, each case's instance and its episodes of the first trial: bare, and trained if that differs.
    tasks: dict[str, list[dict[str, Any]]]
    #: Data URLs, by hash.
    images: dict[str, str]
    #: By module, the median time that its code took in the test episodes in which it ran.
    module_seconds: dict[str, float]

    @property
    def modules(self) -> list[str]:
        return sorted({name for cases in self.index.values() for *_, spoke in cases for name in spoke})


#: A list of cases in the viewer: its name, its results, and each side's harness by its version and its hash.
_Listing = tuple[str, TaskResult, dict[tuple[str, str], Harness]]


def viewer_of(run: VerifiedRun) -> Viewer | None:
    stage = run.test or run.stages.get("compare")
    if stage is None or not stage.sealed or run.project is None:
        return None
    with reading(stage.folder) as ledger:
        played = {
            (_version(each["address"]), each["task"], each["case"]["id"], each["harness"]): each
            for each in ledger.payloads("episode")
            if each["pool"] == "test" and not re.search("/(arm|trial)=", each["address"])
        }
        own = {task.id for task in run.project.tasks if task.has_own_agent}
        index, tasks = dict[str, list[list[Any]]](), dict[str, list[dict[str, Any]]]()
        for name, task, sides in _tested(run, run.project, played) if run.test else _compared(run):
            index[name], tasks[name] = [], []
            for pair in task.pairs:
                both = [played[version, task.task, pair.case, arm] for version, arm in sides]
                shown: list[dict[str, Any]] = [
                    _conversation(each, harness, own_agent=(task.benchmark or task.task) in own)
                    | ({"version": version} if version else {})
                    for each, ((version, _), harness) in zip(both, sides.items(), strict=True)
                ]
                instance = clip(legible(both[0]["case"]["instance"]), _TEXT_CHARS)
                spoke = sorted({turn["module"] for turn in shown[-1]["turns"] if "module" in turn})
                loss = _groups_of_loss(both[0], both[-1]) if pair.trained < 1 else {}
                index[name].append([pair.case, float(pair.base), float(pair.trained), _label(both[0]), loss, spoke])
                tasks[name].append({"instance": instance, "episodes": shown})
        # If not all images fit, every task's first cases get theirs.
        by_place = itertools.chain.from_iterable(itertools.zip_longest(*tasks.values()))
        in_order = (each for case in by_place if case for each in case["episodes"])
        return Viewer(index, tasks, data_urls(ledger, _images_in(in_order)), _module_seconds(ledger))


def world_samples(run: VerifiedRun, tasks: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """For each world, a few of its episodes, as many real ones of its task, and their images.

    `tasks` gives each world's task, by the text that the addresses of the world's episodes hold.
    """
    found: dict[str, dict[str, Any]] = {scope: {"images": {}} for scope in tasks}
    own = {task.id for task in run.project.tasks if task.has_own_agent} if run.project else set()
    for side, stage in (("world", "train"), ("real", "explore")) if tasks else ():
        with reading(run.stages[stage].folder) as ledger:
            played = defaultdict[str, dict[str, Any]](dict)
            for each in ledger.payloads("episode"):
                for scope, task in tasks.items():
                    in_world = each["pool"] == "world" and scope in each["address"]
                    if each["steps"] and (in_world if side == "world" else each["task"] == task):
                        played[scope].setdefault(each["case"]["id"], each)
            for scope, task in tasks.items():
                # Losses come first, and of those the latest, since early ones may be of a design that was replaced.
                few = sorted(played[scope].values(), key=lambda each: each["outcome"] == "lost")[::-1][:_SAMPLES]
                found[scope][side] = [_conversation(each, None, own_agent=task in own) for each in few]
                found[scope]["images"] |= data_urls(ledger, _images_in(found[scope][side]))
    return found


def _module_seconds(ledger: Reader) -> dict[str, float]:
    taken = defaultdict[str, list[float]](list)
    for each in ledger.payloads("module-time"):
        for module, seconds in each["seconds"].items():
            taken[module].append(seconds)
    return {module: median(seconds) for module, seconds in taken.items()}


def _groups_of_loss(base: Any, lost: Any) -> dict[str, str]:
    """How the trained agent lost a case, what it answered, and the right answer or else what the scorer said."""
    last = lost["steps"][-1] if lost["steps"] else {"feedback": None, "decision": {}}
    given, right = _answer(lost), _plain(lost["case"]["instance"].get("answer", last["feedback"]))
    right = re.sub(r"^The answer is (.*)\.$", r"\1", right)
    if lost["reason"] not in _ANSWERED:
        mode, given = lost["reason"].partition(":")[0], ""
    elif right and re.search(rf"(?<![\w.-]){re.escape(right)}(?!\.?\w)", given, re.IGNORECASE):
        mode = "the right answer is in the reply"
    elif given == _answer(base):
        mode = "a wrong answer" if base is lost else "the same wrong answer as before"
    else:
        mode = "a wrong answer from a module" if last["decision"].get("edits") else "a new wrong answer"
    groups = {"mode": mode, "right": right or "(not known)", "given": given or "(none)"}
    return {by: clip(name, _LABEL_CHARS) for by, name in groups.items()}


def _answer(episode: Any) -> str:
    """What the user's own agent returned, or else the last action."""
    if episode["reason"] == "the agent returned" and episode["last"]:
        return _plain(episode["last"]["text"].removeprefix("The agent returned: "))
    return _plain(episode["steps"][-1]["decision"]["action"]) if episode["steps"] else ""


def _plain(value: Any) -> str:
    return "" if value is None else one_line(value if isinstance(value, str) else legible(value))


def _tested(run: VerifiedRun, project: Project, played: Iterable[tuple[str, ...]]) -> Iterator[_Listing]:
    arms = run.trained_arms((task, harness) for _, task, _, harness in played)
    harnesses = {task: harness for task, _, harness in delivered(run)}
    for task in run.results.tasks:
        sides = {("", task.baseline): baseline_of(project, task.benchmark or task.task)}
        sides.setdefault(("", arms[task.task]), harnesses[task.task])
        yield task.task, task, sides


def _compared(run: VerifiedRun) -> Iterator[_Listing]:
    found = run.output("compare", VersionResults)
    assert found is not None
    for name, results in zip(found.names[1:], found.results, strict=True):
        for task in results.tasks:
            own = found.harnesses[str(task.harness_id)].with_skill(task.skill)
            sides = {(found.names[0], task.baseline): found.harnesses[task.baseline], (name, own.id): own}
            yield name if len(results.tasks) == 1 else f"{name}, {task.task}", task, sides


def _version(address: str) -> str:
    return unquote(found[1]) if (found := re.search("/version=([^/]*)", address)) else ""


def _label(episode: Any) -> str:
    return clip(one_line(episode["steps"][0]["observation"]["text"]), _LABEL_CHARS) if episode["steps"] else ""


def _conversation(episode: Any, harness: Harness | None, *, own_agent: bool) -> dict[str, Any]:
    """Retell a stored episode as turns, each with who spoke. It stays JSON, since validating thousands is slow.

    The system prompt depends on the harness, so without one it is left out.
    """
    turns, speaker = [], "user" if own_agent else "environment"
    for step in episode["steps"]:
        decision = step["decision"]
        if harness and "system" in step and (prompt := harness.at_site(step.get("site", 1)).system_for(step["system"])):
            turns.append(_turn("system", prompt))
        turns += [_seen(speaker, step["observation"]), *_notes(decision, "notes", "vetoes")]
        if (whole := decision.get("turn")) and whole["text"] and not whole["index"]:
            turns.append(_turn("agent", whole["text"]))
        turns += [*_notes(decision, "overruled", "edits"), *_reply(decision)]
        speaker = "tool" if turns[-1]["who"] == "call" else "user" if own_agent else "environment"
        turns += [_turn("feedback", step["feedback"])] if step["feedback"] else []
    if episode["last"] and not (episode["steps"] and episode["last"] == episode["steps"][-1]["observation"]):
        # The last step's feedback judges how the episode ended, so it stays last.
        place = len(turns) - bool(turns and turns[-1]["who"] == "feedback")
        turns.insert(place, _seen("output" if own_agent else speaker, episode["last"]))
    is_graded = episode.get("grade", 0) not in (0, 1) and episode["score"] is not None
    result = f"scored {episode['score']:g}" if is_graded else episode["outcome"]
    return {"result": result, "reason": episode["reason"], "turns": turns}


def _reply(decision: Any) -> list[dict[str, Any]]:
    action = decision["action"]
    if decision["problem"]:
        return [
            *[_turn("agent", decision.get("reply", ""))] * ("reply" in decision),
            _turn("problem", decision["problem"]),
        ]
    if isinstance(action, dict) and action.keys() == {"tool", "arguments"}:
        return [_turn("call", f"{action['tool']}({legible(action['arguments'])})")]
    return [_turn("agent", action if isinstance(action, str) else legible(action))]


def _notes(decision: Any, *kinds: str) -> list[dict[str, Any]]:
    return [_turn(kind, note["text"]) | {"module": note["module"]} for kind in kinds for note in decision.get(kind, ())]


def _seen(who: str, observation: Any) -> dict[str, Any]:
    data = "" if observation["data"] is None else f"\n{legible(observation['data'])}"
    return _turn(who, observation["text"] + data) | ({"images": observation["images"]} if observation["images"] else {})


def _turn(who: str, text: str) -> dict[str, Any]:
    return {"who": who, "text": clip(text, _TEXT_CHARS)}


def _images_in(conversations: Iterable[dict[str, Any]]) -> Iterator[str]:
    return (name for each in conversations for turn in each["turns"] for name in turn.get("images", ()))


def data_urls(ledger: Reader, images: Iterable[str]) -> dict[str, str]:
    """Return data URLs for as many of these images as fit, from the first on."""
    wanted = dict.fromkeys(images)
    sizes = {each["hash"]: each["bytes"] for each in ledger.payloads("artifact")} if wanted else {}
    totals = itertools.accumulate(sizes.get(name, 0) for name in wanted)
    fitting = {name for name, total in zip(wanted, totals, strict=True) if total <= _IMAGE_BYTES}
    stored = ledger.artifacts() if fitting else ()
    return {
        name: f"data:{media_type(image)};base64,{base64.b64encode(image).decode()}"
        for name, image in stored
        if name in fitting
    }
