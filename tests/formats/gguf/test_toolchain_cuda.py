import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from quantship.core.errors import InputError, ToolError
from quantship.core.process import Job
from quantship.core.progress import Activity
from quantship.core.toolchain import MARKER
from quantship.engines.llama_cpp.server import LlamaServer
from quantship.formats.gguf import toolchain_build, toolchain_cuda
from quantship.formats.gguf.toolchain import check_gpu, ensure_llama_cpp, require_backend
from quantship.formats.gguf.toolchain_build import cmake_options, read_tree
from quantship.formats.gguf.toolchain_cuda import choose_cuda_compiler, list_own_compilers, wheels_folder, wheels_root
from quantship.formats.gguf.toolchain_offload import require_cuda_device, require_offload
from quantship.recipe.model import LlamaCppSettings
from quantship.recipe.profile import Profile
from quantship.serving.server import Needs
from tests.support.drivers import set_own_compilers, simulate_driver, write_nvcc
from tests.support.files import write_files
from tests.support.gpus import gpu, simulate_gpus, simulate_machine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA is for Linux")
NEW_GCC = "host_config.h:143:2: error: #error -- unsupported GNU version! gcc versions later than 12 are not supported!"


@pytest.fixture
def bare(monkeypatch, tmp_path):
    """A machine with a current driver, and no nvcc or toolchains."""
    monkeypatch.setenv("QUANTSHIP_TOOLCHAINS", str(tmp_path / "toolchains"))
    set_own_compilers(monkeypatch)
    simulate_driver(monkeypatch, "580.95.05", 13000)


@pytest.mark.parametrize(
    ("spec", "own", "fault"),
    [
        ("h100", ("12.4", 90), None),
        ("b200", ("12.4", 90), "cannot compile for sm_100"),
        ("dgx-spark", ("12.8", 120), "cannot compile for sm_121"),
        ("h100", ("13.2", 121), "newer than the NVIDIA driver 580.95.05 (CUDA 13.0)"),
        ("h100", ("12.0", 90, NEW_GCC), "test program: unsupported GNU version! gcc versions later than 12"),
    ],
)
def test_the_wheels_stand_in_for_an_nvcc_that_cannot_work(bare, monkeypatch, tmp_path, spec, own, fault):
    nvcc = write_nvcc(tmp_path / "nvcc", *own)
    set_own_compilers(monkeypatch, nvcc)
    with simulate_machine(spec) as machine:
        compiler = choose_cuda_compiler(machine, {})
        _, check = check_gpu(machine)
    assert compiler.nvcc == (str(wheels_root() / "bin/nvcc") if fault else nvcc)
    assert (check.status, (fault or nvcc) in check.detail) == ("ok", True)


def test_an_old_nvcc_on_the_path_does_not_hide_the_one_in_cuda_home(monkeypatch, tmp_path):
    old, new = write_nvcc(tmp_path / "old/nvcc", "11.5", 86), write_nvcc(tmp_path / "new/bin/nvcc", "12.8", 120)
    simulate_driver(monkeypatch, "570.86.15", 12080)
    monkeypatch.setattr(toolchain_cuda, "DEFAULT_HOME", str(tmp_path / "new"))
    for name in ("CUDACXX", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "old"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "new"))
    assert list_own_compilers() == [old, new]
    with simulate_machine("h100") as machine:
        assert choose_cuda_compiler(machine, {}).nvcc == new


@pytest.mark.parametrize(
    ("cuda", "release", "is_used"),
    [(12040, "12.8", True), (12020, "12.4", True), (12020, "12.8", False), (12080, "13.0", False)],
)
def test_a_driver_too_old_for_the_wheels_takes_a_later_minor_version(
    bare, monkeypatch, tmp_path, cuda, release, is_used
):
    simulate_driver(monkeypatch, "550.54.15", cuda)
    set_own_compilers(monkeypatch, write_nvcc(tmp_path / "nvcc", release, 90))
    with simulate_machine("h100") as machine:
        _, check = check_gpu(machine)
    assert (check.status, "newer than" in check.detail) == (("ok", False) if is_used else ("problem", True))


def test_a_toolkit_that_is_upgraded_in_place_gets_a_new_build(bare, monkeypatch, tmp_path):
    folders = set()
    for release in ("12.8", "13.0"):
        set_own_compilers(monkeypatch, write_nvcc(tmp_path / "nvcc", release, 120))
        toolchain_cuda._ask.cache_clear()
        with simulate_machine("h100"):
            folders.add(toolchain_build.build_folder(SimpleNamespace(engine_digest=""), "cuda", ()).path)
    assert len(folders) == 2


def test_only_the_machines_architectures_are_compiled_unless_an_image_or_the_recipe_needs_others(bare, monkeypatch):
    def architectures(*cmake_args):
        return [each.partition("=")[2] for each in cmake_options("cuda", cmake_args) if "ARCHITECTURES" in each]

    with simulate_gpus(gpu("H100", 80), gpu("RTX 4090", 24, capability=(8, 9)), gpu("H100", 80)):
        assert architectures() == ["89-real;90-real"]
        assert architectures("-DCMAKE_CUDA_ARCHITECTURES=80") == ["80"]
        assert f"-DCMAKE_BUILD_RPATH={wheels_root() / 'lib'}" in cmake_options("cuda", ())
        monkeypatch.setenv("QUANTSHIP_PORTABLE", "1")
        assert architectures() == []


@pytest.mark.parametrize(
    ("capability", "cuda", "words"), [((9, 0), 12040, "driver to 580 or later"), ((7, 0), 13000, "capability 7.0")]
)
def test_a_gpu_that_no_nvcc_suits_is_refused_before_any_install(bare, monkeypatch, tmp_path, capability, cuda, words):
    simulate_driver(monkeypatch, "550.54.15", cuda)
    with simulate_gpus(gpu("A GPU", 32, capability=capability)) as machine:
        with pytest.raises(InputError, match=f"(?s){words}.*-DGGML_CUDA=OFF"):
            ensure_llama_cpp(LlamaCppSettings())
        assert [check.status for check in check_gpu(machine)] == ["ok", "problem"]
        for settings in ({"cmake_args": ["-DGGML_CUDA=OFF"]}, {"gpu_layers": 0}):
            assert require_backend(machine, LlamaCppSettings(**settings)) == "cpu"
    assert not list((tmp_path / "toolchains").glob("*"))


def test_a_host_compiler_that_the_wheels_refuse_can_be_replaced(bare, monkeypatch):
    write_nvcc(wheels_root() / "bin/nvcc", "13.0", 121, NEW_GCC)
    (wheels_folder().path / MARKER).touch()
    with simulate_machine("h100") as machine:
        with pytest.raises(InputError, match=r"(?s)unsupported GNU version.*CUDAHOSTCXX"):
            choose_cuda_compiler(machine, {})
        monkeypatch.setenv("CUDAHOSTCXX", "g++-12")
        assert choose_cuda_compiler(machine, {}).is_from_wheels


@pytest.mark.parametrize(("host_used_gib", "jobs"), [(0, 20), (110, 4), (119, 1)])
def test_compile_jobs_are_bounded_by_the_free_memory(bare, tmp_path, host_used_gib, jobs):
    tools = {"cmake": b"#!/bin/sh", "ninja": b'#!/bin/sh\necho "$2" > jobs'}
    for program in write_files(tmp_path / "bin", tools).iterdir():
        program.chmod(0o755)
    tree = read_tree(write_files(tmp_path / "tree", {"CMakeLists.txt": b"", "convert_hf_to_gguf.py": b""}))
    with simulate_machine("dgx-spark", host_used_gib=host_used_gib, cores=20, memory_bytes=119 << 30):
        toolchain_build.compile_tools(tree, "cuda", (), tmp_path / "bin", is_pinned=True)
        assert int((toolchain_build.build_folder(tree, "cuda", ()).path / "jobs").read_text()) == jobs


def buffers(**sizes):
    return "".join(
        f"0.1 I load_tensors: {name:>12} model buffer size = {mib:8.2f} MiB\n" for name, mib in sizes.items()
    )


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (buffers(CPU_Mapped=281.8, CUDA0=4403.5), None),
        (buffers(CPU_Mapped=9) + "$ llama-server\n" + buffers(CUDA1=9), None),
        ("llm_load_tensors:      CUDA0 buffer size =  4155.99 MiB\n", None),
        ("a fork that logs no buffers\n", None),
        (
            buffers(CPU_Mapped=4685.3, CUDA_Host=10, CUDA0=0) + "llama_kv_cache: CUDA0 KV buffer size = 9 MiB",
            "no layer",
        ),
        ("E ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected\n", "no CUDA-capable device"),
    ],
)
def test_a_server_without_weights_on_a_gpu_is_refused(tmp_path, log, words):
    job = Job(tmp_path, tmp_path / "log", SimpleNamespace())
    job.log.write_text(f"$ llama-server\n{log}")
    if words:
        with pytest.raises(ToolError, match=words):
            require_offload(job)
    else:
        assert require_offload(job) is None


@pytest.mark.real
def test_a_real_server_that_fell_back_to_the_cpu_is_stopped(llama, session, tmp_path):
    """The CPU build stands in for a CUDA build that has lost its GPU. A profile's flags keep `-ngl` away from it."""
    file, job = session.prepare(llama)[1], Job(tmp_path, tmp_path / "log", Activity(""))
    with simulate_machine("h100", cores=1) as machine:
        server = LlamaServer(replace(llama, backend="cuda", machine=machine), file, Profile(args=("--fit", "off")))
        assert server.target == "h100"
        with pytest.raises(ToolError, match="no layer on the GPU"), server.running(job, Needs(256)):
            pytest.fail("the server was handed out")
    assert "CPU_Mapped model buffer size" in job.log.read_text()


@pytest.mark.real
def test_a_build_without_a_cuda_device_is_refused(llama, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(InputError, match="cannot use the GPU"):
        require_cuda_device(llama.tool("llama-server"))
