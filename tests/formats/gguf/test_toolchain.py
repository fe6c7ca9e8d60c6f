import re
import sys
import tomllib
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from quantship.api.formats import Context
from quantship.core.errors import InputError
from quantship.core.machine import Gpu, this_machine
from quantship.core.toolchain import Lock
from quantship.formats.gguf import format as gguf_format
from quantship.formats.gguf import toolchain_build, toolchain_cuda
from quantship.formats.gguf.toolchain import ensure_llama_cpp
from quantship.formats.gguf.toolchain_build import (
    choose_backend,
    cmake_options,
    fetch_revision,
    read_tree,
    require_compiler,
)
from quantship.recipe.model import LlamaCppSettings, Recipe
from quantship.recipe.variants import canonical_name, pinned_types
from tests.support.files import write_files
from tests.support.forks import commit_all, git

ROOT = Path(__file__).parents[3]
TREE = {"CMakeLists.txt": b"", "convert_hf_to_gguf.py": b"", "conversion/llama.py": b"", "src/llama.cpp": b""}
H100 = (Gpu(name="NVIDIA H100", memory_bytes=80 << 30),)


@pytest.mark.parametrize("name", ["cuda", "llama-cpp", "modelopt", "vllm"])
def test_each_lock_pins_its_dependency_group_and_names_no_host(name):
    group = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"][name]
    lock = Lock(name)
    assert lock.requirements == group
    for requirement in group:
        package, _, version = requirement.partition(";")[0].partition("==")
        assert lock.version_of(package.partition("[")[0]).startswith(version)
    assert all(re.match(r"#|[\w.-]+==[\w.+]+( ;|$)", line) for line in lock.path.read_text().splitlines())


@pytest.mark.parametrize(
    ("edited", "changes"),
    [
        ("src/llama.cpp", (False, True)),
        ("conversion/llama.py", (True, False)),
        ("README.md", (False, False)),
        ("build/generated.cpp", (False, False)),
    ],
)
def test_converter_and_engine_are_hashed_separately(tmp_path, edited, changes):
    before = read_tree(write_files(tmp_path, TREE | {"build/CMakeCache.txt": b""}))
    after = read_tree(write_files(tmp_path, {edited: b"fixed"}))
    assert (after.converter_digest != before.converter_digest, after.engine_digest != before.engine_digest) == changes


def test_a_git_revision_is_a_branch_a_tag_or_a_commit(tmp_path):
    first = commit_all(write_files(tmp_path, TREE))
    git(tmp_path, "tag", "--annotate", "v1", "--message=v1")
    second = commit_all(write_files(tmp_path, {"src/llama.cpp": b"new"}))
    for revision, commit, content in [("main", second, "new"), ("v1", first, ""), (first[:9], first, "")]:
        folder, found = fetch_revision(tmp_path.as_uri(), revision)
        assert (found, (folder / "src/llama.cpp").read_text()) == (commit, content)
    for unknown in ("nope", "0" * 40):
        with pytest.raises(InputError, match="has no revision"):
            fetch_revision(tmp_path.as_uri(), unknown)
    with pytest.raises(InputError, match="Cannot read the git repository"):
        fetch_revision((tmp_path / "absent").as_uri(), "main")


@pytest.mark.parametrize(
    ("platform", "gpus", "cmake_args", "backend"),
    [
        ("linux-x86_64", H100, (), "cuda"),
        ("linux-aarch64", H100, ("-DGGML_CUDA_FA=OFF",), "cuda"),
        ("linux-x86_64", (), (), "cpu"),
        ("linux-x86_64", H100, ("-DGGML_CUDA=OFF",), "cpu"),
        ("linux-x86_64", H100, ("-DGGML_CUDA:BOOL=false",), "cpu"),
        ("linux-x86_64", H100, ("-D", "GGML_CUDA=0"), "cpu"),
        ("linux-x86_64", H100, ("-DGGML_CUDA=OFF", "-DGGML_CUDA=ON"), "cuda"),
        ("darwin-arm64", (), (), "metal"),
    ],
)
def test_the_backend_follows_the_machine(monkeypatch, platform, gpus, cmake_args, backend):
    monkeypatch.setattr(toolchain_cuda, "list_own_compilers", list)
    machine = this_machine().model_copy(update={"platform": platform, "gpus": gpus})
    assert choose_backend(machine, cmake_args) == backend
    options = cmake_options(backend, ())
    assert ("-DGGML_CUDA=ON" in options, "-DGGML_METAL=ON" in options) == (backend == "cuda", backend == "metal")


def test_a_missing_compiler_is_an_input_error(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(InputError, match=r"no C\+\+ compiler"):
        require_compiler()


@pytest.mark.real
def test_the_shipped_type_names_are_those_of_llama_quantize(llama):
    assert set(map(canonical_name, llama.quant_types())) == set(pinned_types())


@pytest.mark.real
def test_a_checkout_with_the_same_engine_needs_no_compile_and_gets_no_bindings(llama):
    own = ensure_llama_cpp(LlamaCppSettings(path=llama.tree.folder))
    assert own.bin_folder.resolve() == llama.bin_folder
    assert (llama.has_bindings, own.has_bindings) == (True, False)


@pytest.mark.parametrize(
    ("backend", "cmake_args", "is_pinned", "grouped"),
    [
        ("cpu", (), True, [True, False]),
        ("cpu", (), False, [False]),
        ("cpu", ("-DGGML_VULKAN=ON",), True, [False]),
        ("cuda", (), True, [False]),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="other systems always get a stock compile")
def test_only_the_pinned_cpu_build_is_grouped_and_a_stock_compile_follows_its_failure(
    tmp_path, monkeypatch, backend, cmake_args, is_pinned, grouped
):
    monkeypatch.setenv("QUANTSHIP_TOOLCHAINS", str(tmp_path / "toolchains"))
    monkeypatch.setattr(toolchain_cuda, "list_own_compilers", list)
    cmake = b'#!/bin/sh\necho "$@" >> calls; case "$*" in *llama-cpp.cmake*) exit 1; esac'
    for program in write_files(tmp_path / "bin", {"cmake": cmake, "ninja": b"#!/bin/sh"}).iterdir():
        program.chmod(0o755)
    tree = read_tree(write_files(tmp_path / "tree", TREE))
    toolchain_build.compile_tools(tree, backend, cmake_args, tmp_path / "bin", is_pinned=is_pinned)
    folder = toolchain_build.build_folder(tree, backend, cmake_args)
    assert ["llama-cpp.cmake" in call for call in (folder.path / "calls").read_text().splitlines()] == grouped
    assert folder.is_finished


@pytest.mark.parametrize(
    ("is_compiled", "is_fork", "is_gguf", "is_refused", "order"),
    [
        (False, False, False, False, ["trial", "download", "compiled"]),
        (False, False, False, True, ["trial"]),
        (False, True, False, False, ["compiled", "trial"]),
        (False, False, True, False, ["compiled", "trial"]),
        (True, False, False, False, ["compiled", "trial"]),
    ],
)
def test_only_an_accepted_source_is_downloaded_during_the_compile(
    store, tmp_path, monkeypatch, is_compiled, is_fork, is_gguf, is_refused, order
):
    events = []

    @contextmanager
    def installing(settings):
        yield SimpleNamespace(is_compiled=is_compiled, quant_types=list)
        events.append("compiled")

    def try_conversion(*_):
        events.append("trial")
        if is_refused:
            raise InputError("Unknown architecture.", "")

    monkeypatch.setattr(gguf_format, "installing_llama_cpp", installing)
    monkeypatch.setattr(gguf_format, "_try_conversion", try_conversion)
    context = Context(store, Recipe(llama_cpp=LlamaCppSettings(path=tmp_path if is_fork else None)))
    with pytest.raises(InputError) if is_refused else nullcontext():
        gguf_format.GGUF.prepare([], SimpleNamespace(is_gguf=is_gguf), context, lambda: events.append("download"))
    assert events == order
