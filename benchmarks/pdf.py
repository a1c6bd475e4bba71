"""Time and peak memory for reading PDFs, each in a new process.

    python -m benchmarks.pdf [FILE...]

With no file, it makes PDFs of 30 and 300 pages, with two columns of text and a picture on each page.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path


def read(file):
    from trinity.stages.discover.documents.extract import extract

    began = time.monotonic()
    text = extract(file, "application/pdf", 1000).text
    # Not ru_maxrss, which starts from the parent's.
    peak = next(line.split()[1] for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    pages, size = text.count("\f") + 1, file.stat().st_size / 1e6
    print(f"{file.name}: {pages} pages, {size:.1f} MB, {time.monotonic() - began:.1f} s, peak {int(peak) / 1e3:.0f} MB")


def made(folder):
    from tests.support.pdfs import column, pdf

    lines = [f"Line {row} says that the agent must find the red ball." for row in range(55)]
    for count in (30, 300):
        (file := folder / f"{count}.pdf").write_bytes(pdf(*[column(lines) + column(lines, 320)] * count, picture=250))
        yield file


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        read(Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            for each in sys.argv[1:] or made(Path(scratch)):
                subprocess.run([sys.executable, "-m", "benchmarks.pdf", "--one", str(each)], check=True)
