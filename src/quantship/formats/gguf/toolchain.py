"""The llama.cpp toolchain: converter, tools, server and, for the pinned revision, the bindings."""

import re
import subprocess
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import yaml

from quantship.core.driver import require_working_driver
from quantship.core.errors import InputError, ToolError
from quantship.core.files import CONFIGS, sha256_json
from quantship.core.locks import core_share, held_cores
from quantship.core.machine import CPU, Machine, SetupCheck, target_of, this_machine
from quantship.core.parallel import in_background
from quantship.core.process import Command, Job, tool_environment
from quantship.core.toolchain import Lock, ToolchainFolder, create_venv, interpreter, pip, python_in, run_script
from quantship.core.torch_packages import create_torch_environment, ensure_torch, needs_cuda
from quantship.formats.gguf.toolchain_build import (
    Backend,
    SourceTree,
    build_folder,
    choose_backend,
    compile_tools,
    fetch_revision,
    read_cmake_variables,
    read_commit,
    read_tree,
    require_compiler,
)
from quantship.formats.gguf.toolchain_cuda import choose_cuda_compiler, ensure_cuda_compiler, wheels_folder
from quantship.formats.gguf.toolchain_offload import require_cuda_device
from quantship.recipe.model import LlamaCppSettings

LOCK = Lock("llama-cpp")
_BINDINGS = "llama-cpp-python"
_BUILD_TOOLS = ("cmake", "ninja", "scikit-build-core")
_PINNED_TREE = Path("source/vendor/llama.cpp")


@dataclass(frozen=True)
class LlamaCpp:
    packages_setting: ClassVar[str] = "llama_cpp.packages"

    settings: LlamaCppSettings
    tree: SourceTree
    commit: str | None
    python: Path
    bin_folder: Path
    backend: Backend
    machine: Machine

    @property
    def has_bindings(self) -> bool:
        """Whether llama-cpp-python can load this build. It mirrors the pinned revision's C structs, so not a fork."""
        return not self.settings.is_fork

    @property
    def is_compiled(self) -> bool:
        return build_folder(self.tree, self.backend, self.settings.cmake_args).is_finished

    @property
    def packages_key(self) -> str:
        return sha256_json([LOCK.digest, self.settings.packages])

    @property
    def engine_key(self) -> str:
        return sha256_json([self.tree.engine_digest, self.settings.cmake_args])

    @property
    def threads(self) -> int:
        return self.settings.threads or self.machine.cores

    @property
    def working_threads(self) -> int:
        """The thread count for a tool that starts now, given other running jobs. Results do not depend on it."""
        available = held_cores() or core_share()
        return self.threads if available >= self.machine.cores else min(self.threads, available)

    @property
    def thread_variables(self) -> dict[str, str]:
        return dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(self.working_threads))

    @property
    def uses_gpu(self) -> bool:
        return self.backend != "cpu" and self.settings.gpu_layers != 0

    @property
    def target(self) -> str:
        """The target that llama.cpp runs on: `cpu` whenever it uses no GPU."""
        return target_of(self.machine) if self.uses_gpu else CPU

    @property
    def runtime_inputs(self) -> dict[str, object]:
        """The step inputs that a measurement depends on, other than the model."""
        return {
            "engine": self.engine_key,
            "hardware": [self.backend, self.machine.cpu, [gpu.name for gpu in self.machine.gpus]],
            "threads": self.threads,
            "GPU layers": self.settings.gpu_layers,
        }

    def tool(self, name: str) -> Path:
        return self.bin_folder / name

    @property
    def scores_whole_chunks(self) -> bool:
        return self.has_bindings

    def run_script(self, job: Job, script: str, arguments: Command, env: Mapping[str, str] | None = None) -> None:
        run_script(job, self.python, script, arguments, {"LLAMA_CPP_LIB_PATH": str(self.bin_folder), **(env or {})})

    def usage(self, tool: str) -> str:
        command = [str(self.tool(tool)), "--help"]
        result = subprocess.run(command, capture_output=True, text=True, env=tool_environment(), check=False)
        return result.stdout + result.stderr

    def quant_types(self) -> list[str]:
        usage = self.usage("llama-quantize")
        types = re.findall(r"^ *\d+ +or +(\w+) *:", usage, re.MULTILINE)
        if not types:
            next_step = f"Delete {self.bin_folder.parent} to have it compiled again."
            raise ToolError("llama-quantize --help lists no quantization types.", next_step, usage[-1000:])
        return [name.upper() for name in types]

    def versions(self) -> dict[str, str]:
        origin = self.settings.model_dump(mode="json", context={"public": True})
        return {
            "llama.cpp": self.commit or "unknown",
            "llama.cpp origin": origin["git"] or origin["path"] or f"{_BINDINGS} {LOCK.version_of(_BINDINGS)}",
            "llama.cpp converter sha256": self.tree.converter_digest,
            "llama.cpp engine sha256": self.tree.engine_digest,
            "llama.cpp backend": self.backend,
        }


def ensure_llama_cpp(settings: LlamaCppSettings, backend: Backend | None = None) -> LlamaCpp:
    """Install and compile llama.cpp if needed. `backend` defaults to the best one for this machine."""
    with installing_llama_cpp(settings, backend) as llama:
        return llama


@contextmanager
def installing_llama_cpp(settings: LlamaCppSettings, backend: Backend | None = None) -> Iterator[LlamaCpp]:
    """Yield as soon as the converter works. The tools are compiled beside the block, and are ready when it ends."""
    machine = this_machine()
    backend = backend or require_backend(machine, settings)
    if backend == "cuda":
        require_compiler()
        ensure_cuda_compiler(machine, read_cmake_variables(settings.cmake_args))
    own_tree = None
    commit: str | None = _read_pin()["llama_cpp_commit"]
    if settings.path:
        own_tree, commit = settings.path, read_commit(settings.path)
    elif settings.git and settings.revision:
        own_tree, commit = fetch_revision(settings.git, settings.revision)
    environment = _environment_folder(settings.packages)
    if not environment.is_finished:
        require_compiler()
    with in_background() as start:
        torch = start(lambda: environment.is_finished or ensure_torch(with_cuda=needs_cuda()))
        source = _source_folder().ensure("download llama.cpp", _download_source)
        tree, build_tools = read_tree(own_tree or source / _PINNED_TREE), python_in(source).parent
        start(lambda: compile_tools(tree, backend, settings.cmake_args, build_tools, is_pinned=not own_tree))
        torch.result()
        environment.ensure("install llama.cpp's converter", lambda job: _install(job, source, settings.packages))
        bin_folder = build_folder(tree, backend, settings.cmake_args).path / "bin"
        llama = LlamaCpp(settings, tree, commit, python_in(environment.path), bin_folder, backend, machine)
        yield llama
    if backend == "cuda" and llama.uses_gpu and machine.gpus:
        require_cuda_device(llama.tool("llama-server"))


def require_backend(machine: Machine, settings: LlamaCppSettings) -> Backend:
    """Return the backend to compile on this machine. Raise InputError instead of leaving its GPU unused."""
    backend = choose_backend(machine, settings.cmake_args)
    if backend == "cuda":
        try:
            require_working_driver(machine)
            choose_cuda_compiler(machine, read_cmake_variables(settings.cmake_args))
        except InputError:
            if settings.gpu_layers != 0:
                raise
            return "cpu"
    return backend


def check_gpu(machine: Machine) -> Iterator[SetupCheck]:
    """Yield the lines of `quantship doctor` on the GPU, and on whether llama.cpp can use it."""
    backend, names = choose_backend(machine), ", ".join(gpu.name for gpu in machine.gpus)
    if backend == "cpu":
        yield SetupCheck("GPU", "ok", "none; everything runs on the CPU")
        return
    yield SetupCheck("GPU", "ok", f"{names or machine.cpu}, through {backend}")
    if backend != "cuda":
        return
    try:
        compiler = choose_cuda_compiler(machine, {})
        if build := _find_pinned_build():
            require_cuda_device(build / "bin" / "llama-server")
    except InputError as error:
        yield SetupCheck("CUDA build", "problem", f"{error.cause} {error.next_step}")
        return
    origin = compiler.nvcc
    if compiler.is_from_wheels:
        state = "installed" if wheels_folder().is_finished else "which the first release installs"
        origin = f"the nvcc in NVIDIA's wheels, {state}"
    yield SetupCheck("CUDA build", "ok", " ".join([f"with {origin}.", *compiler.passed_over]))


def pinned_is_built() -> bool:
    return _environment_folder(()).is_finished and _find_pinned_build() is not None


def _find_pinned_build() -> Path | None:
    source = _source_folder()
    if not source.is_finished:
        return None
    try:
        build = build_folder(read_tree(source.path / _PINNED_TREE), choose_backend(this_machine()), ())
    except InputError:  # no nvcc can work
        return None
    return build.path if build.is_finished else None


def _read_pin() -> dict[str, str]:
    pin: dict[str, str] = yaml.safe_load((CONFIGS / "toolchains" / "llama-cpp.yaml").read_text())
    return pin


def _source_folder() -> ToolchainFolder:
    """The pinned source, with cmake and ninja: all that a compile needs."""
    inputs = {"lock": LOCK.digest, "source": _read_pin()["sha256"], "python": interpreter()}
    return ToolchainFolder("llama-cpp-source", inputs)


def _environment_folder(packages: Sequence[str]) -> ToolchainFolder:
    return ToolchainFolder("llama-cpp-python", {**_source_folder().inputs, "packages": packages, "cuda": needs_cuda()})


def _install(job: Job, source: Path, packages: Sequence[str]) -> None:
    # Build the bindings without a library: LLAMA_CPP_LIB_PATH points them at our one build.
    env = {**_with_build_tools(source), "CMAKE_ARGS": "-DLLAMA_BUILD=OFF"}
    pip(job, ["wheel", "--no-deps", "--no-build-isolation", source / "source"], env, environment=source)
    bindings = next(job.folder.glob("*.whl"))
    others = [name for name in LOCK.requirements if not name.startswith((_BINDINGS, *_BUILD_TOOLS))]
    create_torch_environment(job, LOCK, [bindings.name, *others], with_cuda=needs_cuda())
    bindings.unlink()
    if packages:
        pip(job, ["install", *packages])


def _with_build_tools(source: Path) -> dict[str, str]:
    return {"PATH": f"{python_in(source).parent}:{tool_environment().get('PATH', '')}"}


def _download_source(job: Job) -> None:
    create_venv(job)
    pip(job, ["install", "--no-compile", "--constraint", LOCK.path, *_BUILD_TOOLS])
    requirement = job.folder / "source.txt"
    requirement.write_text(f"{_BINDINGS}=={LOCK.version_of(_BINDINGS)} --hash=sha256:{_read_pin()['sha256']}\n")
    options = ["--no-deps", "--no-binary", _BINDINGS, "--no-build-isolation", "--require-hashes"]
    pip(job, ["download", *options, "--requirement", requirement], _with_build_tools(job.folder))
    archive = next(job.folder.glob("*.tar.gz"))
    with tarfile.open(archive) as tar:
        # The archive's leftover git metadata can send ninja into an endless reconfiguration.
        members = [member for member in tar if ".git" not in Path(member.name).parts]
        # Python before 3.11.4 has no filter; pip has already verified the archive's hash.
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(job.folder, members)
    (job.folder / archive.name.removesuffix(".tar.gz")).rename(job.folder / "source")
    archive.unlink()
