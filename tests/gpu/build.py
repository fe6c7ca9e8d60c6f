"""llama.cpp compiles for the GPU, and its server finds the GPU."""

import re
import subprocess

from quantship.core.process import tool_environment
from quantship.formats.gguf.toolchain import ensure_llama_cpp
from quantship.recipe.load import load_recipe


def run(options):
    llama = ensure_llama_cpp(load_recipe(options.recipe).llama_cpp)
    yield f"llama.cpp {(llama.commit or 'of an unknown commit')[:9]} is built for {llama.backend}."
    command = [llama.tool("llama-server"), "--list-devices"]
    listing = subprocess.run(command, env=tool_environment(), capture_output=True, text=True, check=True).stdout
    devices = re.findall(r"^ *(CUDA\d+: .*)", listing, re.MULTILINE)
    assert options.on_cpu or (llama.backend == "cuda" and devices), f"llama-server finds no GPU: {listing}"
    yield from (f"{device}." for device in devices[:1])
