"""Classifiers with no language model, on the rows and the sealed cases of a Banking77 run.

    python -m benchmarks.banking77 examples/banking77/cases.jsonl RUN

Each is fitted to the run's practice and gate rows. The strength of regularisation is chosen by cross-validation there.
"""

import json
import sys
from pathlib import Path

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC

from trinity.core.statistics import gain, interval

CLASSIFIERS = {
    "nearest row": KNeighborsClassifier(1, metric="cosine"),
    "linear SVM": GridSearchCV(LinearSVC(random_state=0), {"C": [0.1, 0.3, 1, 3]}),
}


def main(cases, run):
    rows = [*map(json.loads, cases.read_text("utf-8").splitlines())]
    [pools] = json.loads((run / "discover/handoff.json").read_bytes())["pools"].values()
    [result] = json.loads((run / "route/test-results.json").read_bytes())["tasks"]
    row_of = {case["id"]: rows[case["instance"]["row"] - 1] for pool in pools.values() for case in pool}
    train, pairs = [row_of[case["id"]] for case in pools["practice"] + pools["gate"]], result["pairs"]
    print(f"{len(train)} training rows, {len(pairs)} sealed cases")
    for arm in ("base", "trained"):
        print(f"{arm}: {sum(pair[arm] for pair in pairs) / len(pairs):.1%}")
    for name, classifier in CLASSIFIERS.items():
        words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
        characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
        model = make_pipeline(make_union(words, characters), classifier)
        model.fit([row["question"] for row in train], [row["answer"] for row in train])
        test = [row_of[pair["case"]] for pair in pairs]
        guesses = model.predict([row["question"] for row in test])
        right = [int(guess == row["answer"]) for guess, row in zip(guesses, test, strict=True)]
        leads = [[pair["trained"] - won for pair, won in zip(pairs, right, strict=True)]]
        low, high = interval(leads)
        lead = f"{100 * gain(leads):+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
        print(f"{name}: {sum(right) / len(right):.1%}; the trained agent against it: {lead}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
