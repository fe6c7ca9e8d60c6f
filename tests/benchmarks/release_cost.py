"""Usage: python tests/benchmarks/release_cost.py [SOURCE [OPTION...]]

Times `quantship --help`, a release in an empty home, and its rerun. Build the toolchain first, and run nothing else.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

QUANTSHIP = Path(sys.executable).with_name("quantship")


def help_seconds():
    started = time.perf_counter()
    subprocess.run([QUANTSHIP, "--help"], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def release(arguments, home):
    started, own, with_server = time.perf_counter(), 0, 0
    process = psutil.Popen([QUANTSHIP, "release", *arguments], env=os.environ | {"QUANTSHIP_HOME": home})
    while process.poll() is None:
        with suppress(psutil.Error):
            resident = process.memory_info().rss
            server = sum(child.memory_info().rss for child in process.children() if "uvicorn" in child.cmdline())
            own, with_server = max(own, resident), max(with_server, resident + server)
        time.sleep(0.5)
    return (
        f"exit {process.returncode} after {time.perf_counter() - started:.0f} s; orchestrator {own / 1e6:.0f} MB, "
        f"{with_server / 1e6:.0f} MB with the embedded Prefect server"
    )


if __name__ == "__main__":
    print(f"--help: {statistics.median(help_seconds() for _ in range(11)):.2f} s")
    with tempfile.TemporaryDirectory() as empty:
        for name in ("release", "rerun"):
            print(f"{name}: {release(sys.argv[1:] or ['HuggingFaceTB/SmolLM2-135M-Instruct'], empty)}", flush=True)
