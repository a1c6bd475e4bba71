"""`doctor --live` against the real cost of three templates, with the embedded model at a nominal price.

python -m benchmarks.estimate OUT
"""

import re
import subprocess
import sys
from pathlib import Path

from tests.support.commands import real_command
from trinity.cli.init import make_project
from trinity.config.variables import DEFAULT_MODELS
from trinity.reports.metrics import measure

MODEL = f'\n[models.m]\nmodel = "local:{DEFAULT_MODELS["local"]}"\nusd_per_mtok = {{ input = 4, output = 20 }}\n'


def main(out):
    for template in ("driver", "dataset", "gymnasium"):
        make_project(project := out / template, template)
        with (project / "trinity.toml").open("a") as file:
            file.write(MODEL)
        said = subprocess.run(
            real_command("doctor", project, "--live"), check=True, stdout=subprocess.PIPE, text=True
        ).stdout
        (project / "doctor.txt").write_text(said)
        subprocess.run(real_command("run", project, "--out", project / "run"), check=True, stdout=subprocess.DEVNULL)
        calls, usd = re.search(r"A whole run: about ([\d,]+) calls; \$([\d.]+\d)", said).groups()
        real = measure([project / "run"])
        print(f"| {template} | {calls} | {real.model_usage.calls} | ${usd} | ${real.monetary_cost:.4f} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
