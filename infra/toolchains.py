"""Builds the toolchains into an image, where no GPU is to be seen. Usage: python infra/toolchains.py cpu|cuda"""

import argparse
import logging

from quantship.recipe.model import Recipe
from quantship.recipe.vllm import VllmOrigin
from quantship.toolchains.llama_cpp import ensure_llama_cpp
from quantship.toolchains.modelopt import ensure_modelopt
from quantship.toolchains.vllm import ensure_vllm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=("cpu", "cuda"))
    backend, recipe = parser.parse_args().backend, Recipe()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    ensure_llama_cpp(recipe.llama_cpp, backend)
    ensure_modelopt(recipe.modelopt, for_gpus=backend == "cuda")
    if backend == "cuda":
        ensure_vllm(VllmOrigin())


if __name__ == "__main__":
    main()
