"""Checks that this machine's driver and compilers suit the vLLM that quantship installs."""

from quantship.core.driver import require_cuda
from quantship.core.errors import Problems
from quantship.core.machine import Machine, target_of
from quantship.core.triton_setup import require_triton
from quantship.engines.vllm.toolchain import LOCK
from quantship.recipe.model import Recipe


def require_vllm_setup(recipe: Recipe, machine: Machine) -> None:
    origin, problems = recipe.vllm.origin_for(target_of(machine)), Problems()
    if origin.is_own:  # a command or an image brings its own CUDA and Python
        return
    if origin.version in (None, LOCK.version_of("vllm")):
        with problems.collect():
            require_cuda(machine, LOCK, "vLLM", "Or set vllm.command or vllm.image to a vLLM built for an older CUDA.")
    with problems.collect():
        require_triton(machine)
    problems.raise_any()
