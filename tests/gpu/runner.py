"""Runs each part in a process of its own, and writes the page.

This file imports only the standard library, so that a missing package skips the parts that need it, and no others.
"""

import argparse
import importlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Each is the function `run` of the module of its name.
PARTS = ("nvml", "build", "kernels", "modelopt", "offload", "fit", "tuning", "vllm", "release")
_BUILD = "build"
# These measure neither speed nor free memory, which the compile would disturb.
_BESIDE_THE_BUILD = ("kernels", "modelopt")
_NEED_THE_BUILD = ("offload", "fit", "tuning", "release")
_LIMIT_S = 3600
_NO_NETWORK = re.compile(r"NewConnectionError|name resolution|Network is unreachable|ConnectTimeout")
# A path may follow a compiler's -I or -L, or a colon. A URL's does not match.
_FOLDERS = re.compile(r"(?:(?<![\w/.])|(?<=-[A-Z])|(?<=file://))(?:/[^/\s'\"]+)+/(?=[^/\s])")
_ERROR_LINES, _LINE_WIDTH = 8, 240


class SkippedError(Exception):
    """The part cannot run on this machine, for the reason that is given."""


@dataclass(frozen=True)
class Options:
    folder: Path
    model: str
    recipe: str
    on_cpu: bool


@dataclass(frozen=True)
class Result:
    status: str
    lines: list[str]
    """The figures of a part that passed, the reason for a skip, or the figures so far and then the error."""
    seconds: float = 0


def query_gpus(fields):
    """Ask nvidia-smi, which is independent of the code under test. Return one list of values for each GPU."""
    if not (program := shutil.which("nvidia-smi")):
        return []
    command = [program, f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return [line.split(", ") for line in done.stdout.splitlines()] if done.returncode == 0 else []


def run_here(name, options):
    figures = []
    try:
        for figure in importlib.import_module(f"tests.gpu.{name}").run(options):
            print(figure, flush=True)
            figures.append(figure)
    except SkippedError as error:
        return Result("skipped", [*figures, str(error)])
    except Exception as error:
        traceback.print_exc()
        if reason := find_reason_to_skip(error):
            return Result("skipped", [*figures, reason])
        output = getattr(error, "output", None) or ""
        lines = f"{type(error).__name__}: {error}".splitlines()[:_ERROR_LINES] + output.splitlines()[-_ERROR_LINES:]
        return Result("FAILED", [*figures, *lines])
    return Result("passed", figures)


def find_reason_to_skip(error):
    if isinstance(error, ModuleNotFoundError) and error.name.partition(".")[0] not in ("quantship", "tests"):
        return f"The Python package {error.name} is not installed."
    if type(error).__name__ == "UnreachableError":
        return "The Hub cannot be reached. Pass a small chat model's folder as --model."
    if _NO_NETWORK.search(getattr(error, "output", None) or ""):
        return "A toolchain is not installed, and pip cannot reach its index."
    return None


def run_in_a_process(name, options, arguments):
    started, result = time.monotonic(), options.folder / f"{name}.json"
    env = os.environ | {
        "QUANTSHIP_HOME": str(options.folder / "home"),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")])),
    }
    # A test must not reach the user's own servers.
    env = {key: value for key, value in env.items() if not key.startswith(("PREFECT_", "MLFLOW_", "QUANTSHIP_SHARED"))}
    command = [sys.executable, "-m", "tests.gpu", *arguments, "--run-part", name]
    with (
        (options.folder / f"{name}.log").open("wb") as log,
        subprocess.Popen(command, env=env, stdout=log, stderr=log) as process,
    ):
        try:
            process.wait(_LIMIT_S)
            failure = f"Its process ended with status {process.returncode}, and without a result."
        except subprocess.TimeoutExpired:
            process.kill()  # quantship's reaper ends the tools
            failure = f"It had not finished after {_LIMIT_S // 60} minutes."
    fields = json.loads(result.read_bytes()) if result.exists() else asdict(Result("FAILED", [failure]))
    return Result(**fields | {"seconds": time.monotonic() - started})


def describe_machine():
    gpus = query_gpus("name,memory.total,compute_cap,driver_version")
    yield f"- {platform.system()} {platform.machine()}, Python {platform.python_version()}, {os.cpu_count()} threads"
    for name, mib, capability, driver in dict.fromkeys(map(tuple, gpus)):
        count = sum(gpu[0] == name for gpu in gpus)
        memory = f"{mib} MiB" if mib.isdigit() else "unified memory"
        yield f"- {count} x {name}, {memory}, compute capability {capability}, driver {driver}"
    if shutil.which("git") and (ROOT / ".git").exists():
        done = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
        yield f"- quantship {done.stdout.strip() or 'of an unknown commit'}"


def hide_folders(line):
    if len(home := str(Path.home())) > 1:
        line = re.sub(rf"{re.escape(home)}(?![\w.-])(?!/\S)", "~", line)  # its last part is the user's name
    return _FOLDERS.sub("", line)


def render_page(machine, names, results, seconds, on_cpu):
    """The page is meant to be sent to others, so it holds no folder of this machine."""
    title = "# quantship's GPU test, tried on the CPU" if on_cpu else "# quantship's GPU test"
    rows, errors = ["| Part | Result | Seconds | Details |", "|---|---|---|---|"], []
    for name in names:
        result = results.get(name) or Result("not finished", [])
        lines = [hide_folders(line)[:_LINE_WIDTH] for line in result.lines]
        if result.status == "FAILED":
            errors += ["", f"## {name}", "", *(f"    {line}" for line in lines)]
            lines = [f"See below, and {name}.log."]
        details = " ".join(lines).replace("|", "\\|")
        rows.append(f"| {name} | {result.status} | {result.seconds:.0f} | {details} |")
    return "\n".join([title, "", *machine, f"- {seconds:.0f} s in all", "", *rows, *errors, ""])


def run_all(names, options, arguments):
    started, machine, results = time.monotonic(), list(describe_machine()), {}
    has_gpu, page = bool(query_gpus("name")), options.folder / "result.md"

    def write_page():
        page.write_text(render_page(machine, names, results, time.monotonic() - started, options.on_cpu))

    def run(name):
        if not (has_gpu or options.on_cpu):
            results[name] = Result("skipped", ["nvidia-smi finds no GPU."])
        elif name in _NEED_THE_BUILD and (build := results.get(_BUILD)) and build.status != "passed":
            results[name] = Result("skipped", [f"It needs the part {_BUILD}, which has not passed."])
        else:
            print(f"{name}: started", file=sys.stderr)
            results[name] = run_in_a_process(name, options, arguments)
            print(f"{name}: {results[name].status}", file=sys.stderr)

    with ThreadPoolExecutor(1) as pool:
        compiling = None
        for name in names:
            write_page()  # a run that is cut off still leaves its results so far
            if name == _BUILD:
                compiling = pool.submit(run, name)
                continue
            if compiling and name not in _BESIDE_THE_BUILD:
                compiling.result()
            run(name)
        if compiling:
            compiling.result()
    write_page()
    shutil.rmtree(options.folder / "home", ignore_errors=True)
    print(f"{page.read_text()}\nThis page is {page}, and each part's log is beside it.")
    return int(any(result.status == "FAILED" for result in results.values()))


def main(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description="Run the paths that a CPU cannot.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default, all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for `vllm` and `release`")
    parser.add_argument("--recipe", default="default", help="for your own llama.cpp or vLLM")
    parser.add_argument("--output", type=Path, default=ROOT / "build", help="the results go into its gpu-test/")
    parser.add_argument("--on-cpu", action="store_true", help="try the test itself, as far as a CPU can")
    parser.add_argument("--run-part", help=argparse.SUPPRESS)
    given = parser.parse_args(arguments)
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"There is no part {min(unknown)}. Choose from: {', '.join(PARTS)}.")
    options = Options(given.output.absolute() / "gpu-test", given.model, given.recipe, given.on_cpu)
    if given.run_part:
        result = run_here(given.run_part, options)
        (options.folder / f"{given.run_part}.json").write_text(json.dumps(asdict(result)))
        return 0
    # Stored steps of an earlier run would be reused, and so not tested.
    shutil.rmtree(options.folder, ignore_errors=True)
    options.folder.mkdir(parents=True)
    return run_all([name for name in PARTS if name in (given.parts or PARTS)], options, arguments)
