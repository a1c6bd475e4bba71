"""Run the quickstart on some seeds, and print its gain, time and memory.

    python benchmarks/quickstart.py OUT 0 1 2

Memory is the peak, sampled twice a second, of the resident sizes of the command and all its descendants, added up.
"""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

TRINITY = [sys.executable, "-m", "trinity"]


def resident_bytes(pid: int) -> int:
    total = 0
    with contextlib.suppress(OSError):
        total += int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(resident_bytes(int(child)) for child in children.read_text().split())
    return total


def measure(folder: Path, seed: int) -> str:
    subprocess.run([*TRINITY, "init", folder], check=True, stdout=subprocess.DEVNULL)
    file = folder / "trinity.toml"
    file.write_text(file.read_text().replace("\nseed = 0\n", f"\nseed = {seed}\n"))
    start, peak = time.monotonic(), 0
    with subprocess.Popen([*TRINITY, "run", folder, "--out", folder / "run"], stdout=sys.stderr) as process:
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(0.5)
    minutes = (time.monotonic() - start) / 60
    if process.returncode:
        sys.exit(f"Seed {seed} ended with status {process.returncode}.")
    metrics = json.loads(subprocess.check_output([*TRINITY, "metrics", folder / "run", "--json"]))
    overall = metrics["overall"]
    low, high = (100 * end for end in overall["interval"])
    return (
        f"| {seed} | {overall['base']:.0%} | {overall['trained']:.0%} | {100 * overall['gain']:+.0f} "
        f"| {low:+.0f} to {high:+.0f} | {metrics['modelUsage']['calls']} | {minutes:.1f} | {peak / 1e9:.2f} |"
    )


if __name__ == "__main__":
    print("| seed | bare | trained | gain | 95% interval | calls | minutes | GB |\n" + "|---" * 8 + "|")
    for seed in map(int, sys.argv[2:]):
        print(measure(Path(sys.argv[1]) / f"seed-{seed}", seed), flush=True)
