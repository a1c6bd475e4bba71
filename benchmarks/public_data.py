"""GSM8K and Banking77, unchanged, against replies in natural wording that are always right or always wrong.

python -m benchmarks.public_data GSM8K.jsonl BANKING77.csv
"""

import csv
import json
import sys
from pathlib import Path

from trinity.adapters.builtin.dataset import DataSet

NUMBERS = ("Step 1 gives 12, so that makes ${:,} in all.", "Add 3 and 4.\nAnswer: **{}** after 2 days", "\\boxed{{{}}}")
INTENTS = ("The customer's intent is {}.", "It is not about a PIN.\nAnswer: {}", "I would file this under `{}`.")


def shares(options, wordings, right, wrong):
    driver = DataSet(options | {"reply": "free"})
    for name, answers in (("right", right), ("wrong", wrong)):
        wins = [
            driver.step(driver.reset({}, {"row": row}), wording.format(answer)).success
            for row, answer in enumerate(answers, 1)
            for wording in wordings
        ]
        print(f"{options['path']}, always {name}: {sum(wins)} of {len(wins)}")


def main(gsm8k, banking):
    solutions = [json.loads(line)["answer"] for line in gsm8k.read_text("utf-8").splitlines()]
    numbers = [int(each.rpartition("#### ")[2].replace(",", "")) for each in solutions]
    shares({"path": str(gsm8k), "scorer": "number", "decimal": "."}, NUMBERS, numbers, [each + 1 for each in numbers])
    with banking.open(encoding="utf-8", newline="") as file:
        intents = [row["category"] for row in csv.DictReader(file)]
    labels = sorted({*intents})
    options = {"path": str(banking), "question": "text", "answer": "category", "choices": True}
    spaced = [each.replace("_", " ") if row % 2 else each for row, each in enumerate(intents)]
    shares(options, INTENTS, spaced, [labels[labels.index(each) - 1] for each in intents])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
