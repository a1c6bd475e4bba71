import re
import subprocess
import sys
from pathlib import Path


def test_every_parser_reads_or_clearly_refuses_damaged_input(reference):
    arguments = [sys.executable, "-m", "tests.support.fuzzing", reference.run, "60"]
    result = subprocess.run(arguments, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(re.findall(r"60 inputs, [1-9]\d* refused, 0 faults", result.stdout)) == 13, result.stdout
