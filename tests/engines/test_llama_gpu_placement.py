"""How llama-server's flags spread a model over simulated GPUs."""

from itertools import pairwise
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from quantship.core.errors import UnsupportedError
from quantship.core.step import StoredFile
from quantship.engines.llama_cpp.engine import LLAMA_CPP
from quantship.engines.llama_cpp.server import LlamaServer
from quantship.formats.gguf.artifact import GgufArtifact
from quantship.formats.gguf.toolchain import LlamaCpp
from quantship.recipe.model import LlamaCppSettings
from quantship.recipe.profile import Profile
from quantship.serving.launch import private_address
from quantship.serving.server import Needs
from tests.support.gpus import GIB, gpu, simulate_gpus, simulate_machine

H100, NEEDS = "NVIDIA H100 PCIe", Needs(1024)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Eight layers of 1 GiB, as a sparse file. Each token takes 256 KiB of cache."""
    path = tmp_path_factory.mktemp("model") / "model.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in {"block_count": 8, "context_length": 131072, "embedding_length": 8192}.items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_head_count(64)
    shapes = {"token_embd": 32} | {
        f"blk.{layer}.{name}": rows for layer in range(8) for name, rows in (("attn_k", 8192), ("ffn_up", 57344))
    }
    for name, rows in shapes.items():
        writer.add_tensor_info(f"{name}.weight", (rows, 8192), np.dtype(np.float16), rows * 8192 * 2)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        size = file.truncate(8 * GIB + 2**20)
    return GgufArtifact("model", "F16", (StoredFile(path, size, "a sparse model"),))


@pytest.fixture
def launch(model, tmp_path):
    def started(*cards, needs=NEEDS, args="", **settings):
        with simulate_gpus(*cards) as machine:
            tree = SimpleNamespace(engine_digest="")
            llama = LlamaCpp(LlamaCppSettings(**settings), tree, None, None, tmp_path, "cuda", machine)
            server = LlamaServer(llama, model, Profile(args=args.split()))
            with server.step("load", {}, needs).device(), server.launch(private_address(), tmp_path, needs) as made:
                words = list(map(str, made.command))
                return SimpleNamespace(
                    flags=dict(pairwise(words)),
                    visible=made.env.get("CUDA_VISIBLE_DEVICES"),
                    use=server.gpu_use(),
                    target=server.target,
                    is_crowded=server.is_crowded(NEEDS),
                    lanes=server.placer(NEEDS).lanes(),
                )

    return started


def test_a_model_that_fits_one_gpu_leaves_the_other_gpus_free(launch):
    server = launch(*[gpu(H100, 80) for _ in range(3)])
    assert (server.visible, server.flags["-ngl"], "-ts" in server.flags) == ("GPU-0", "9", False)
    assert (server.use, server.lanes, server.target) == ((1, 1), 3, "h100")


def test_a_larger_model_is_split_by_free_memory(launch):
    server = launch(gpu(H100, 8, used_gib=4), gpu(H100, 8))
    first, second = map(int, server.flags["-ts"].split(","))
    assert (server.visible, first + second, server.use, server.lanes) == ("GPU-0,GPU-1", 9, (2, 1), 1)
    assert first <= 3


def test_layers_that_do_not_fit_stay_on_the_cpu_and_the_gpu_share_is_reported(launch):
    server = launch(gpu(H100, 6))
    assert 1 < int(server.flags["-ngl"]) < 7
    assert server.use == (1, (int(server.flags["-ngl"]) - 1) / 8)


def test_a_profile_with_placement_flags_gets_no_automatic_split(launch):
    server = launch(gpu(H100, 80), gpu(H100, 80), args="--cpu-moe")
    assert (server.visible, "-ngl" in server.flags, server.use) == (None, False, (2, None))


def test_zero_gpu_layers_hides_the_gpus_and_counts_as_a_cpu_run(launch):
    server = launch(gpu(H100, 80), gpu_layers=0)
    assert (server.visible, server.target, server.use[0]) == ("", "cpu", 0)


def test_serve_uses_the_largest_context_that_fits(launch):
    assert launch(gpu(H100, 80), needs=None).flags["--ctx-size"] == "131072"
    server = launch(gpu(H100, 16), needs=None)
    assert (4 * 4096 < int(server.flags["--ctx-size"]) < 8 * 4096, server.flags["-ngl"]) == (True, "9")


@pytest.mark.parametrize(
    "options", [{"args": "-ngl 0"}, {"args": "--device none"}, {"args": "-ngl 99", "gpu_layers": 0}]
)
def test_a_cpu_run_sees_no_gpu_whatever_the_profiles_flags(launch, options):
    server = launch(gpu(H100, 80), **options)
    assert (server.visible, server.target, server.use[0]) == ("", "cpu", 0)


def test_the_gpu_with_most_free_memory_is_chosen_and_a_crowded_gpu_is_detected(launch):
    server = launch(gpu(H100, 24, used_gib=18), gpu(H100, 24))
    assert (server.visible, server.is_crowded) == ("GPU-1", False)
    assert (launch(gpu(H100, 24, used_gib=18)).is_crowded, launch(gpu(H100, 6)).is_crowded) == (True, False)


def make_server(model, machine, folder, args=""):
    llama = LlamaCpp(LlamaCppSettings(), SimpleNamespace(engine_digest=""), None, None, folder, "cuda", machine)
    return LlamaServer(llama, model, Profile(args=args.split()))


@pytest.mark.parametrize("spec", ["8xh100", "dgx-spark", "3x6GiB", "4GiB,8GiB", "6GiB"])
@pytest.mark.parametrize("args", ["", "-ctk q8_0 -c 8192", "--cpu-moe", "-ngl 0"])
def test_an_idle_machine_starts_the_command_that_was_planned_for_it(model, tmp_path, spec, args):
    with simulate_machine(spec, used_gib=0.45, host_used_gib=5) as machine:  # the driver's and the system's own
        server, needs = make_server(model, machine, tmp_path, args), Needs(2048, slots=4)
        with server.step("load", {}, needs).device(), server.launch(private_address(), tmp_path, needs) as made:
            env = {name: value.replace("GPU-", "") for name, value in made.env.items()}
    planned = LLAMA_CPP.plan_server(server._ask(needs))
    assert (tuple(made.command[3:-6]), env) == (planned.args, planned.env)


def test_a_model_beyond_unified_memory_is_not_served_and_its_tools_run_on_the_cpu(model, tmp_path):
    with simulate_machine("dgx-spark", host_used_gib=112) as machine:
        server = make_server(model, machine, tmp_path)
        assert server.placer(NEEDS).env()["CUDA_VISIBLE_DEVICES"] == ""
        with pytest.raises(UnsupportedError, match="Stop the other programs"):
            server.launch(private_address(), tmp_path, NEEDS).__enter__()
