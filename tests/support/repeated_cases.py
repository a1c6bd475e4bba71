"""A run in which nothing can be learnt but the answers by heart, and every question stands five times."""

import random
import re
import string
import zlib

import trinity
from tests.support.plain_agents import plain

COPIES, QUESTIONS = 5, 40


def labelled(chance, count):
    """Questions of nonsense words, each with an arbitrary label."""
    texts = (" ".join("".join(chance.choices(string.ascii_lowercase, k=6)) for _ in range(8)) for _ in range(count))
    return [{"q": text, "answer": chance.choice("AB")} for text in texts]


def retyped(chance, text):
    slip = chance.randrange(len(text) - 6)
    return chance.choice([text.upper(), f"Hi, {text}?", f"{text}  thanks!", text[:slip] + text[slip + 1 :], text])


def copy_of(chance, case, kind):
    """`ids` differ in an id, `retyped` also in their wording, and `notes` in a text that the agent does not send."""
    own = {"id": chance.randrange(10**9)}
    own |= {"q": retyped(chance, case["q"])} if kind == "retyped" else {}
    return case | own | ({"note": labelled(chance, 1)[0]["q"]} if kind == "notes" else {})


def marks(text):
    """Short hashes of a question's first whole words. A prompt that held the words themselves would be rejected."""
    hashes = (f"{zlib.crc32(word.encode()):x}" for word in re.findall(r"\b[a-z]{6}\b", text.lower())[:3])
    return [each.translate(str.maketrans("0123456789", "ghijklmnop")) for each in hashes]


def model(request):
    """It follows a hint for the question's words. Without one it guesses, the same way for the same prompt."""
    known = marks(request["messages"][-1]["text"])
    hints = re.findall(r"([a-p]+)=([AB])", request["system"])
    guess = "AB"[random.Random(request["system"] + request["messages"][-1]["text"]).randrange(2)]
    return next((label for mark, label in hints if mark in known), guess)


def simulate(seed, kind):
    """Run in the working directory. The true gain on new questions is 0."""
    chance, hints = random.Random(seed), {}
    cases = [copy_of(chance, case, kind) for case in labelled(chance, QUESTIONS) for _ in range(COPIES)]

    def memorise(harness, episodes):
        for case in (each["instance"] for each in episodes):
            hints.update(dict.fromkeys(marks(case["q"])[:2], case["answer"]))
        return harness.model_copy(update={"system_prompt": " ".join(map("=".join, hints.items()))})

    settings = {"training": {"max_proposals": 8, "token_price": 0}}
    return trinity.optimize(plain, cases, model=model, propose=memorise, seed=seed, max_episodes=100, settings=settings)
