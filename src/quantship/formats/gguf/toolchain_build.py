"""Fetches a llama.cpp source tree (pinned, a checkout or a git revision) and compiles it."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from quantship.core import progress
from quantship.core.errors import InputError, ToolError
from quantship.core.files import CONFIGS, sha256_file, sha256_json
from quantship.core.machine import Machine, cpu_features, free_memory_bytes, this_machine
from quantship.core.process import COUNTER, Job, Meter, tool_environment, without_credentials
from quantship.core.toolchain import ToolchainFolder, is_portable
from quantship.formats.gguf.toolchain_cuda import choose_cuda_compiler

CONVERTER = "convert_hf_to_gguf.py"
_CONVERTER_PARTS = ("conversion", "gguf-py/gguf")
_CONVERTER_DATA = ("models/ggml-vocab-*.gguf", "models/templates/*.jinja")
_COMPILED_SUFFIXES = frozenset(
    ".c .cc .cl .cmake .comp .cpp .cu .cuh .def .glsl .h .hip .hpp .in .inc .inl .m .metal .mm .s".split()  # noqa: SIM905
)
_NO_PROMPTS = {"GIT_TERMINAL_PROMPT": "0"}
Backend = Literal["cpu", "cuda", "metal"]
TOOLS = ("llama-bench", "llama-gguf-split", "llama-imatrix", "llama-perplexity", "llama-quantize", "llama-server")
# Examples stay enabled, though none is built: older forks keep their tools in examples/.
_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=ON",  # the bindings load libllama
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    # These download files, or need headers that a bare machine lacks.
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_CURL=OFF",
)
# For container images, which are built without a GPU driver to link against.
_PORTABLE = ("-DGGML_NATIVE=OFF", "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined")
_GROUPS = f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={CONFIGS / 'toolchains' / 'llama-cpp.cmake'}"
_AMX_GUARD = f"-DCMAKE_PROJECT_INCLUDE={CONFIGS / 'toolchains' / 'llama-cpp-amx.cmake'}"
_BYTES_PER_COMPILER = 2 << 30
_CMAKE_FALSE = ("", "0", "OFF", "NO", "N", "FALSE", "IGNORE", "NOTFOUND")


@dataclass(frozen=True)
class SourceTree:
    """A llama.cpp checkout. Its converter and engine are hashed apart, so editing one keeps the other's steps."""

    folder: Path
    converter_digest: str
    engine_digest: str


def read_tree(folder: Path) -> SourceTree:
    require_checkout(folder)
    converter = [folder / CONVERTER]
    converter += [path for part in _CONVERTER_PARTS for path in _walk_sources(folder / part) if path.suffix == ".py"]
    converter += [path for pattern in _CONVERTER_DATA for path in folder.glob(pattern)]
    engine = (
        path
        for path in _walk_sources(folder)
        if path.suffix.lower() in _COMPILED_SUFFIXES or path.name == "CMakeLists.txt"
    )
    return SourceTree(folder, _hash_files(folder, converter), _hash_files(folder, engine))


def require_checkout(folder: Path) -> None:
    for name in ("CMakeLists.txt", CONVERTER):
        if not (folder / name).is_file():
            raise InputError(
                f"{folder} is not a llama.cpp checkout: it has no {name}.",
                "Point the recipe's llama_cpp section at the top folder of llama.cpp or of a fork.",
            )


def _walk_sources(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        is_build_output = Path(parent) != folder and {"CMakeCache.txt", "pyvenv.cfg"}.intersection(names)
        folders[:] = [] if is_build_output else [name for name in folders if not name.startswith(".")]
        if not is_build_output:
            yield from filter(Path.is_file, (Path(parent, name) for name in names))


def _hash_files(folder: Path, paths: Iterable[Path]) -> str:
    return sha256_json({path.relative_to(folder).as_posix(): sha256_file(path) for path in paths})


def fetch_revision(url: str, revision: str) -> tuple[Path, str]:
    """Check out the revision, and return its folder and commit. A branch is resolved again on every run."""
    if not shutil.which("git"):
        raise InputError("The recipe names a git repository, but git is not installed.", "Install git.")
    commit = _resolve_revision(url, revision)

    def check_out(job: Job) -> None:
        meter = Meter(r"Receiving objects: +(?P<done>\d+)%", 100)
        job.run("git", ["git", "init", "--quiet", "tree"])
        git = ["git", "-C", "tree"]
        try:
            job.run("git", [*git, "fetch", "--progress", "--depth=1", "--", url, commit], env=_NO_PROMPTS, meter=meter)
        except ToolError:
            # Servers refuse abbreviated commits, and some refuse any commit that is not a branch tip.
            everything = "+refs/heads/*:refs/remotes/origin/*"
            job.run("git", [*git, "fetch", "--progress", "--", url, everything], env=_NO_PROMPTS, meter=meter)
        if _git("-C", job.folder / "tree", "cat-file", "-e", f"{commit}^{{commit}}").returncode:
            raise _unknown_revision(url, revision)
        job.run("git", [*git, "checkout", "--quiet", "--detach", commit])

    inputs = {"url": without_credentials(url), "commit": commit}
    tree = ToolchainFolder("llama-cpp-git", inputs).ensure("fetch llama.cpp", check_out) / "tree"
    return tree, _git("-C", tree, "rev-parse", "HEAD").stdout.strip()


def read_commit(checkout: Path) -> str | None:
    if not shutil.which("git") or not (checkout / ".git").exists():
        return None
    commit = _git("-C", checkout, "rev-parse", "--verify", "--quiet", "HEAD").stdout.strip()
    is_edited = _git("--no-optional-locks", "-C", checkout, "status", "--porcelain", "-uno").stdout
    if commit and is_edited:
        return f"{commit}-dirty"
    return commit or None


def _resolve_revision(url: str, revision: str) -> str:
    if re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    listing = _git("ls-remote", "--", url)
    if listing.returncode:
        raise InputError(
            f"Cannot read the git repository {without_credentials(url)}.",
            "Check llama_cpp.git in the recipe, and your access to it.",
            without_credentials(listing.stderr.strip()),
        )
    commits = {ref: commit for commit, ref in (line.split("\t") for line in listing.stdout.splitlines())}
    refs = (f"refs/tags/{revision}^{{}}", f"refs/tags/{revision}", f"refs/heads/{revision}", f"refs/{revision}")
    for ref in (*refs, revision):
        if ref in commits:
            return commits[ref]
    if re.fullmatch(r"[0-9a-f]{7,39}", revision):
        return revision
    raise _unknown_revision(url, revision)


def _unknown_revision(url: str, revision: str) -> InputError:
    return InputError(
        f"{without_credentials(url)} has no revision {revision}.",
        "Set llama_cpp.revision to one of its branches, tags or commits.",
    )


def _git(*arguments: str | Path) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        ["git", *arguments], capture_output=True, text=True, env=tool_environment(_NO_PROMPTS), check=False
    )


def find_compiler() -> str | None:
    names = os.environ.get("CXX", "").split()[:1] or ["c++", "g++", "clang++"]
    return next(filter(None, map(shutil.which, names)), None)


def require_compiler() -> None:
    if not find_compiler():
        raise InputError(
            "Cannot compile llama.cpp: no C++ compiler was found.",
            "Install one (Debian: apt install build-essential; macOS: xcode-select --install), or set CXX.",
        )


def read_cmake_variables(cmake_args: Sequence[str]) -> dict[str, str]:
    """Read -DNAME=VALUE in all its spellings. As in CMake, the last value wins."""
    return dict(re.findall(r"^-D\s*(\w+)(?::\w+)?=(.*)$", "\n".join(cmake_args), re.MULTILINE))


def choose_backend(machine: Machine, cmake_args: Sequence[str] = ()) -> Backend:
    """Choose from the hardware and the recipe alone, since `machine` may be another one than this."""
    turned_off = {name for name, value in read_cmake_variables(cmake_args).items() if value.upper() in _CMAKE_FALSE}
    if machine.platform == "darwin-arm64" and "GGML_METAL" not in turned_off:
        return "metal"
    return "cuda" if machine.gpus and "GGML_CUDA" not in turned_off else "cpu"


def cmake_options(backend: Backend, cmake_args: Sequence[str]) -> list[str]:
    options = [
        *_OPTIONS,
        f"-DGGML_CUDA={'ON' if backend == 'cuda' else 'OFF'}",
        f"-DGGML_METAL={'ON' if backend == 'metal' else 'OFF'}",
    ]
    if backend == "cuda":
        options += choose_cuda_compiler(this_machine(), read_cmake_variables(cmake_args)).cmake_options
    if is_portable():
        options += _PORTABLE
    return [*options, *cmake_args]


def _compiles_for_amx() -> bool:
    return not is_portable() and "amx_int8" in cpu_features()


def build_folder(tree: SourceTree, backend: Backend, cmake_args: Sequence[str]) -> ToolchainFolder:
    # The code is tuned to this processor and these GPUs, and the cache may be shared with other machines.
    gpus = sorted({gpu.name for gpu in this_machine().gpus}) if backend == "cuda" else []
    options = cmake_options(backend, cmake_args)
    hardware = {"cpu": this_machine().platform} if is_portable() else {"cpu": cpu_features(), "gpus": gpus}
    inputs: dict[str, object] = {"sources": tree.engine_digest, "options": options, "tools": TOOLS, **hardware}
    if _compiles_for_amx():
        inputs["AMX guard"] = 1
    if backend == "cuda":
        inputs |= choose_cuda_compiler(this_machine(), read_cmake_variables(cmake_args)).inputs
    return ToolchainFolder(f"llama-cpp-{backend}", inputs)


def compile_tools(
    tree: SourceTree, backend: Backend, cmake_args: Sequence[str], python_bin: Path, *, is_pinned: bool
) -> None:
    """Compile llama.cpp into its build folder. `python_bin` holds cmake and ninja."""
    machine, ninja = this_machine(), python_bin / "ninja"

    def run(job: Job, *more_options: str) -> None:
        options = ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={ninja}", *cmake_options(backend, cmake_args), *more_options]
        if _compiles_for_amx():
            options.append(_AMX_GUARD)
        job.run("cmake", [python_bin / "cmake", "--fresh", "-S", tree.folder, "-B", ".", *options])
        # A GPU's host is often shared, and with unified memory the models of other jobs are in this memory too.
        memory_bytes = free_memory_bytes() if backend == "cuda" else machine.memory_bytes
        jobs = max(1, min(machine.cores, memory_bytes // _BYTES_PER_COMPILER))
        job.run("The compiler", [ninja, "-j", jobs, *TOOLS], meter=COUNTER)

    def build(job: Job) -> None:
        require_compiler()
        # On a GPU, a token takes so little time that the code around ggml counts. An image is built only once.
        is_plain_cpu = backend == "cpu" and machine.platform.startswith("linux") and not is_portable()
        if is_pinned and is_plain_cpu and not cmake_args:
            try:
                return run(job, _GROUPS)
            except ToolError:
                progress.note(f"The quick compile of llama.cpp failed, so a stock compile follows. See {job.log}")
        return run(job)

    # Ninja redoes whatever it has not logged as finished.
    build_folder(tree, backend, cmake_args).ensure(f"compile llama.cpp for {backend}", build, resumable=True)
