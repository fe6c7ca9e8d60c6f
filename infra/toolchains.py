"""Builds the toolchains during an image build, where no GPU is visible. Usage: python infra/toolchains.py cpu|cuda"""

import argparse
import logging

from quantship.engines.vllm.toolchain import ensure_vllm
from quantship.formats.gguf.toolchain import ensure_llama_cpp
from quantship.formats.modelopt.toolchain import ensure_modelopt
from quantship.recipe.model import Recipe, VllmOrigin
from quantship.stages.evals.harness import Harness


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=("cpu", "cuda"))
    backend, recipe = parser.parse_args().backend, Recipe()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    ensure_llama_cpp(recipe.llama_cpp, backend)
    ensure_modelopt(recipe.modelopt, for_gpus=backend == "cuda")
    Harness(recipe.evals).ensure()
    if backend == "cuda":
        ensure_vllm(VllmOrigin())


if __name__ == "__main__":
    main()
