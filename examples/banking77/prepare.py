"""Write cases.jsonl beside this file, from the folder that holds Banking77's train.csv and test.csv.

python examples/banking77/prepare.py FOLDER
"""

import csv
import json
import random
import sys
from collections import Counter
from pathlib import Path

#: The data set's paper calls this the 30-shot setting.
ROWS_AN_INTENT = 30


def read(file: Path) -> dict[str, str]:
    with file.open(encoding="utf-8", newline="") as lines:
        return {row["text"].strip(): row["category"] for row in csv.DictReader(lines)}


def main(folder: Path) -> None:
    train, test = read(folder / "train.csv"), read(folder / "test.csv")
    shuffled = [text for text in train if text not in test]
    random.Random(0).shuffle(shuffled)
    taken, rows = Counter[str](), [(text, intent, "test") for text, intent in test.items()]
    for text in shuffled:
        taken[train[text]] += 1
        if taken[train[text]] <= ROWS_AN_INTENT:
            rows.append((text, train[text], "train"))
    intents, file = sorted({*train.values()}), Path(__file__).with_name("cases.jsonl")
    cases = ({"question": text, "answer": intent, "choices": intents, "split": part} for text, intent, part in rows)
    file.write_text("".join(json.dumps(case) + "\n" for case in cases), "utf-8")
    print(f"Wrote {file}: {len(intents)} intents, {len(rows) - len(test)} training rows and {len(test)} test rows")


if __name__ == "__main__":
    if len(sys.argv) != 2 or not all(Path(sys.argv[1], name).is_file() for name in ("train.csv", "test.csv")):
        sys.exit("Give the folder that holds Banking77's train.csv and test.csv.")
    main(Path(sys.argv[1]))
