"""Documents about a made-up benchmark, a driver for part of it, and a scripted model that searches them."""

import json
import re

from tests.support.projects import DRIVER, write_project
from tests.support.server import follower, last_text, schema_of

ASPECTS = ("inputs", "outputs", "actions", "success")
DOCUMENTS = {"sums": ("SmallSums", "BigSums", "HugeSums"), "mazes": ("FlatMaze", "DeepMaze"), "keys": ("OneKey",)}
OFFERS = """
def catalogue():
    tops = {"SmallSums": 50, "BigSums": 500, "HugeSums": 5000}
    return [{"name": name, "options": {"kind": "sum", "top": top}, "action_budget": 1} for name, top in tops.items()]
"""


def sentence(name, aspect):
    return f"The {aspect} of {name} are set out in this sentence."


def claims(name):
    return {each: {"quote": sentence(name, each), "claim": f"Its {each}."} for each in ASPECTS}


def document(area):
    tasks = (f"# {name}\n\n" + " ".join(sentence(name, aspect) for aspect in ASPECTS) for name in DOCUMENTS[area])
    return f"These are the {area} of CardBench.\n\n" + "\n\n".join(tasks) + "\n"


def web_page(area):
    body = re.sub(r"(?m)^# (.*)", r"<h1>\1</h1>", re.sub(r"(?m)^(T.*)", r"<p>\1</p>", document(area)))
    return f"<!doctype html><html><body><script>var secret;</script><article>{body}</article></body></html>"


class Researcher:
    """Searches for sums and mazes, and in a later round for keys. `twist` may change any answer.

    `code` holds what it adds to the draft of each task.
    """

    def __init__(self, twist=lambda step, prompt, answer: answer, code=()):
        self._twist, self._code = twist, dict(code)

    def __call__(self, body):
        fields, prompt = schema_of(body)["properties"], last_text(body)
        step = next(iter(fields))
        step = (
            "assign" if prompt.startswith("Directions:") else "match" if "Installed drivers offer" in prompt else step
        )
        if not hasattr(self, step):
            return follower(body)
        return json.dumps(self._twist(step, prompt, getattr(self, step)(prompt, fields)))

    def areas(self, prompt, _):
        return {
            "areas": [
                {"area": area, "queries": [area]} for area in (["keys"] if "so far" in prompt else ["sums", "mazes"])
            ]
        }

    def tasks(self, prompt, _):
        return {
            "tasks": [{"name": name, "benchmark": "CardBench"} for name in re.findall(r"The inputs of (\w+)", prompt)]
        }

    def drafts(self, prompt, _):
        named = re.findall(r'(?m)^- ([\w-]+): "(.*)"$', prompt.partition("\nSpecify ")[2])
        drafts = [{"id": task, "outcome": "specified"} | claims(name) for task, name in named]
        return {"drafts": [draft | self._code.get(draft["id"], {}) for draft in drafts]}

    def inputs(self, _, fields):
        return {each: {"quote": fields[each]["properties"]["quote"]["enum"][0], "claim": "So."} for each in ASPECTS}

    def reviews(self, _, fields):
        ids = fields["reviews"]["items"]["properties"]["id"]["enum"]
        return {"reviews": [{"id": task, "accept": True, "published": True, "reason": ""} for task in ids]}

    def gaps(self, *_):
        return {"gaps": []}

    def directions(self, _, fields):
        names = ["Counting", "Moving"][: fields["directions"]["maxItems"]]
        return {"directions": [{"name": name, "definition": "As it says."} for name in names]}

    def assign(self, _, fields):
        return {task: "Counting" if "sums" in task else "Moving" for task in fields}

    def groups(self, *_):
        return {"groups": []}

    def match(self, prompt, fields):
        names = dict(re.findall(r'(?m)^([\w-]+): the task "(.*?)"', prompt))
        offered = {task: [key for key in own["enum"] if key.endswith(names[task])] for task, own in fields.items()}
        return {task: [*keys, "none"][0] for task, keys in offered.items()}


def search_project(folder, url, discover=(), *, code=True, **tables):
    own = {
        "discover": {"topic": "cards", "drivers": ["./driver.py"], "fetch_delay": 0} | dict(discover),
        "authoring": {"max_tokens": 50, "proposers": 1, "review_rounds": 0, "code": code},
        "training": {"iterations": 0},
        "evaluation": {"instances": 2, "skills": False},
        "exploration": {"episodes": 1},
    }
    write_project(folder, url, **{"driver": DRIVER + OFFERS, "tasks": []} | own | tables)
    (folder / "documents").mkdir(exist_ok=True)
    for area in DOCUMENTS:
        (folder / f"documents/{area}.md").write_text(document(area))
    return folder
