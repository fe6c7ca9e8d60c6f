"""Run this module to build every toolchain that the tests need, in parallel."""

import logging
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from quantship.engines.vllm.toolchain import ensure_vllm
from quantship.formats.gguf.toolchain import ensure_llama_cpp
from quantship.formats.modelopt.toolchain import ensure_modelopt
from quantship.recipe.model import Recipe, VllmOrigin
from quantship.stages.evals.harness import Harness

RIG = Path(__file__).parents[2] / "infra" / "vllm_rig" / "build.py"


def ensure_rig():
    """The path of the live vLLM's command."""
    return subprocess.run([sys.executable, RIG], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    with ThreadPoolExecutor(4) as pool:
        builds = [pool.submit(ensure_llama_cpp, Recipe().llama_cpp), pool.submit(ensure_modelopt, Recipe().modelopt)]
        builds.append(pool.submit(Harness(Recipe().evals).ensure))
        if sys.platform == "linux":
            builds.append(pool.submit(ensure_vllm, VllmOrigin()))
        if (sys.platform, platform.machine()) == ("linux", "x86_64"):
            builds.append(pool.submit(ensure_rig))
    for build in builds:
        build.result()
