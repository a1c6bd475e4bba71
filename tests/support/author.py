"""A scripted author that writes code, for the quiz driver. Tests replace any of its answers."""

import json
import re

from tests.support.projects import PLAIN_DRIVER, SEQUENTIAL, TASKS, write_project
from tests.support.server import follower, schema_of

WORLD = """
import random

def pair(settings, seed):
    chance = random.Random(seed)
    return chance.randrange(settings["top"]), chance.randrange(settings["top"])

def reset(settings, seed):
    a, b = pair(settings, seed)
    return {"text": f"Drill: What is {a} + {b}?", "action_schema": {"type": "integer"}, "state": a + b}

def step(settings, state, action):
    return {"text": "Over.", "state": state, "done": True, "success": action == state}

def routes(settings, seed):
    right = sum(pair(settings, seed))
    return {"solution": [right], "wrong": [right + 1]}
"""

DOTS = """
import random
from PIL import Image

def reset(settings, seed):
    chance, image = random.Random(seed), Image.new("RGB", (16, 16))
    count = chance.randint(1, settings["top"])
    for place in chance.sample(range(256), count):
        image.putpixel(divmod(place, 16), (255, 0, 0))
    return {"text": "How many dots?", "images": [image], "action_schema": {"type": "integer"}, "state": count}

def step(settings, state, action):
    return {"text": "Over.", "done": True, "success": action == state}

def routes(settings, seed):
    return {"solution": [reset(settings, seed)["state"]], "wrong": [0]}
"""

ADDER = """
import re

def run(inputs, carry):
    found = re.search(r"(\\d+) \\+ (\\d+)", inputs["observation"]["text"])
    return found and f"It is {int(found[1]) + int(found[2])}.", None
"""

AXIS = {"name": "top", "description": "the largest term", "levels": [20, 40, 80, 160], "start": 40}
#: The quiz, with the sum shown only as the red of a picture.
PICTURED = PLAIN_DRIVER.replace("import random", "import io, random\nfrom PIL import Image").replace(
    'Observation(text=f"Card #{tag}: {text}")',
    'Observation(text=f"Card #{tag}", images=['
    'Image.new("RGB", (2, 2), ((a + b) % 256, 0, 0)).save(f := io.BytesIO(), "PNG") or f.getvalue()])',
)


def example(text, output, **more):
    return {"step": "", "text": text, "more": "", "output": output} | more


def module(source=ADDER, **fields):
    return {
        "steps": ["1.1"],
        "id": "adder",
        "kind": "inference",
        "hook": "advise",
        "description": "Adds.",
        "prompt": "",
        "inputs": ["observation"],
        "source": source,
        "examples": [example("1 + 2", "It is 3."), example("Hello.", "")],
    } | fields


def submitting(written, prompt, fields):
    """The author's move that adds a `module` to the best candidate. It stops once it is told that it is there."""
    move = {name: [] if field.get("type") == "array" else "" for name, field in fields.items()}
    move["base"] = re.search(r"# The best one, candidate (\d+)", prompt)[1]
    if "it is the same as candidate" in prompt:
        return move | {"action": "stop"}
    drafted = {name: written[name] for name in fields["modules"]["items"]["properties"] if name in written}
    return move | {"action": "submit", "modules": [drafted], "steps": written["steps"], "examples": written["examples"]}


def world(source=WORLD, **fields):
    return {"source": source, "trial": "", "idea": "", "skill": "", "rule_description": "", "rule_source": ""} | fields


def in_turn(*answers):
    """Each answer once, and the last one ever after."""
    left = list(answers)
    return lambda _: left.pop(0) if len(left) > 1 else left[0]


class Author:
    """Answers by the field that marks each request. `asked` holds the prompts under the same marks.

    The mark "hook" stands for a request to change the harness, and its answer is a `module` to submit.

    As actor it copies a note. Without one it is right in every third drill, so that any world passes screening.
    """

    def __init__(self, **answers):
        self.answers = {
            "axes": lambda _: {"name": "drill", "idea": "Add two numbers.", "axes": [AXIS]},
            "trial": lambda _: world(),
            "needs_capability": lambda _: {"reason": "It takes adding.", "needs_capability": True},
            "hook": lambda _: module(),
            "objections": lambda _: {"objections": []},
            "capabilities": lambda _: {"capabilities": [{"name": "adding", "definition": "Exact sums."}]},
        } | answers
        self.asked = {mark: [] for mark in self.answers}
        self._drills = 0

    def __call__(self, body):
        fields, text = schema_of(body)["properties"], prompt_of(body)
        for mark, answer in self.answers.items():
            if mark in fields or (mark == "hook" and "looks" in fields):
                self.asked[mark].append(text)
                if (given := answer(text)) is not None:
                    given = submitting(given, text, fields) if mark == "hook" else given
                    return json.dumps({name: value for name, value in given.items() if name in fields})
        if "answer" in fields and "Note:" not in text and (drill := re.search(r"Drill: What is (\d+) . (\d+)", text)):
            self._drills += 1
            return json.dumps({"answer": int(drill[1]) + int(drill[2]) + bool(self._drills % 3)})
        return follower(body)


def two_levels(**answers):
    """Every task needs `all`. Below that, each needs a capability of its own name."""

    def behaviours(text):
        return {
            "behaviours": [{"step": "1.1", "mistake": word} for word in ("all", re.search(r"Task: (\w+)", text)[1])]
        }

    return Author(
        behaviours=behaviours,
        capabilities=lambda text: {
            "capabilities": [
                {"name": name, "definition": "x"} for name in sorted(set(re.findall(r"- in \w+: (\w+)", text)))
            ]
        },
        capability=lambda text: {"capability": text.split()[-1]},
        **answers,
    )


def prompt_of(body):
    """All that the user's side said."""
    contents = [message["content"] for message in body["messages"] if message["role"] == "user"]
    return "\n".join(content if isinstance(content, str) else content[-1]["text"] for content in contents)


def coding_project(folder, url, *, driver=PLAIN_DRIVER, tasks=TASKS[:1], authoring=None, training=None, **tables):
    """A project whose author writes a world and then a module. It is a search, unless `training` says otherwise."""
    training = training or {}
    is_search = training.keys().isdisjoint({"protocol", "iterations", "gate_pairs"})
    return write_project(
        folder,
        url,
        driver=driver,
        tasks=tasks,
        authoring={"max_tokens": 50, "proposers": 1, "review_rounds": 0} | (authoring or {}),
        training=({"max_episodes": 50, "worlds_first": True} if is_search else SEQUENTIAL)
        | {"starters": False}
        | training,
        **tables,
    )
