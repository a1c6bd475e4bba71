"""The rules of docs/architecture.md that import-linter does not check."""

import ast
import re
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "trinity"


def type_names(file):
    """Its classes and type aliases."""
    for node in ast.parse(file.read_text()).body:
        targets = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]
        names = [node.name] if isinstance(node, ast.ClassDef) else [getattr(each, "id", "") for each in targets]
        yield from (name.lstrip("_") for name in names if re.fullmatch("_?[A-Z][a-z]\\w*|_?[A-Z]+[a-z]\\w*", name))


def test_a_type_name_means_one_thing():
    homes = defaultdict(list)
    for file in PACKAGE.rglob("*.py"):
        for name in type_names(file) if "templates" not in file.parts else ():
            homes[name].append(str(file.relative_to(PACKAGE)))
    assert len(homes) > 300 and {name: files for name, files in homes.items() if len(files) > 1} == {}


def test_a_team_and_its_training_have_no_file_name_in_common():
    at_work, in_training = (
        {file.name for file in (PACKAGE / name).glob("*.py")} for name in ("harness/teams", "stages/team")
    )
    assert at_work & in_training == {"__init__.py"}
