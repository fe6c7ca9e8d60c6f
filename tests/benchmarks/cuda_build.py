"""Usage: python -m tests.benchmarks.cuda_build FOLDER [--capability 9.0] [--full]

Proves that llama.cpp compiles and links with the CUDA compiler in NVIDIA's wheels, on a simulated GPU. FOLDER takes
the toolchains, about 2 GB, and a compile that was interrupted goes on there. Without --full, nothing is optimized and
FlashAttention's kernels are empty. No kernel runs: a stub that finds no GPU stands in for the driver.
"""

import argparse
import os
import re
import resource
import subprocess
import time
from pathlib import Path

import pytest

from quantship.core.errors import InputError
from quantship.core.toolchain import python_in
from quantship.formats.gguf import toolchain, toolchain_build
from quantship.formats.gguf.toolchain_build import TOOLS, build_folder, compile_tools, read_cmake_variables
from quantship.formats.gguf.toolchain_cuda import ensure_cuda_compiler, wheels_root
from quantship.formats.gguf.toolchain_offload import require_cuda_device
from quantship.recipe.model import LlamaCppSettings
from tests.support.drivers import set_own_compilers
from tests.support.gpus import gpu, simulate_gpus

QUICK = (
    "-DGGML_CUDA_FA=OFF",
    "-DCMAKE_CUDA_FLAGS_RELEASE=-Ofc max -DNDEBUG",
    "-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DNDEBUG",
    "-DCMAKE_C_FLAGS_RELEASE=-O0 -DNDEBUG",
    toolchain_build._GROUPS,
)
LOAD_BINDINGS = "import llama_cpp; llama_cpp.llama_backend_init(); print(open('/proc/self/maps').read())"


def run(*command, **env):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | env, check=False)
    return result.stdout + result.stderr


def compile_for(machine, tree, cmake_args):
    started = time.perf_counter()
    build_tools = python_in(toolchain._source_folder().ensure("download llama.cpp", toolchain._download_source)).parent
    assert ensure_cuda_compiler(machine, read_cmake_variables(cmake_args)).is_from_wheels
    compile_tools(tree, "cuda", cmake_args, build_tools, is_pinned=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{time.perf_counter() - started:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} s of CPU")
    print(f"The largest compiler process took {usage.ru_maxrss / 2**20:.2f} GiB")
    return build_folder(tree, "cuda", cmake_args).path / "bin"


def check_links(tools, python):
    wheels = str(wheels_root() / "lib")
    for name in TOOLS:
        listing = run("ldd", "-r", tools / name)
        found = dict(re.findall(r"(libcu\S+) => (\S+)", listing))
        assert found.pop("libcuda.so.1") == f"{os.environ['LD_LIBRARY_PATH']}/libcuda.so.1", listing
        assert found and all(path.startswith(wheels) for path in found.values()), listing
        assert "undefined symbol" not in listing and "not found" not in listing, listing
        assert "usage" in run(tools / name, "--help").lower(), name
        print(f"{name} starts, with the wheels' {', '.join(found)}")
    assert "/stubs" not in run("readelf", "--dynamic", *tools.iterdir())
    maps = run(python, "-c", LOAD_BINDINGS, LLAMA_CPP_LIB_PATH=str(tools))
    assert "libggml-cuda" in maps and f"{wheels}/libcublas" in maps, maps
    print("The bindings load the same libraries")
    with pytest.raises(InputError, match="failed to initialize CUDA") as refusal:
        require_cuda_device(tools / "llama-server")
    print(f"Without a GPU: {refusal.value.cause}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--capability", default="7.5")
    parser.add_argument("--full", action="store_true", help="compile with a user's flags")
    options = parser.parse_args()
    folder, llama = options.folder.resolve(), toolchain.ensure_llama_cpp(LlamaCppSettings())
    card = gpu("A simulated GPU", 16, capability=tuple(map(int, options.capability.split("."))))
    with pytest.MonkeyPatch.context() as patch, simulate_gpus(card) as machine:
        patch.setenv("QUANTSHIP_TOOLCHAINS", str(folder))
        set_own_compilers(patch)
        tools = compile_for(machine, llama.tree, () if options.full else QUICK)
        stub = folder / "driver" / "libcuda.so.1"
        stub.parent.mkdir(exist_ok=True)
        stub.write_bytes((wheels_root() / "lib" / "stubs" / "libcuda.so").read_bytes())
        patch.setenv("LD_LIBRARY_PATH", str(stub.parent))
        check_links(tools, llama.python)


if __name__ == "__main__":
    main()
