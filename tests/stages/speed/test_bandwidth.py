"""The share of the memory-bandwidth limit, on real shapes and simulated GPUs."""

from dataclasses import replace

import pytest

from quantship.core.step import StoredFile
from quantship.engines.llama_cpp import decode_reads as llama_cpp
from quantship.engines.vllm import decode_reads as vllm
from quantship.formats.gguf.artifact import GgufArtifact
from quantship.formats.modelopt.export import Export
from quantship.recipe.gate import BenchmarkSettings
from quantship.recipe.model import Recipe
from quantship.recipe.profile import Profile, Speculative
from quantship.release.card.speed import describe_gpus, make_tables
from quantship.source.checkpoint import Checkpoint
from quantship.source.source import resolve_source
from quantship.stages.speed import other_load
from quantship.stages.speed.bandwidth import BandwidthLimit, find_bandwidth
from quantship.stages.speed.benchmark import Benchmark
from quantship.stages.speed.requests import Timing
from tests.memory.headers import uniform, write_header
from tests.support.fake_engine import FakeServer
from tests.support.gpus import gpu, simulate_gpus, simulate_machine
from tests.support.real_shapes import write_real_shape


def reads_of(folder, name, args=""):
    source = resolve_source(str(write_real_shape(folder, name)), Recipe().source)
    return vllm.count_decode_reads(Checkpoint(source, source.location, {}), Profile(args=args.split()))


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    return reads_of(tmp_path_factory.mktemp("dense"), "llama-8b")


def test_a_dense_model_reads_all_but_its_embeddings_and_each_streams_cache(llama_8b, tmp_path):
    weights, token = 2 * (8_030_261_248 - 128_256 * 4096), 32 * 2 * 8 * 128 * 2
    assert llama_8b.bytes_per_step(64, 576) == weights + 64 * 576 * token
    split = reads_of(tmp_path, "llama-8b", "-tp 2 -dp 4 --kv-cache-dtype fp8")
    assert (split.tensor_parallel, split.bytes_per_step(64, 576)) == (2, weights + 16 * 576 * token / 2)


def test_a_mixture_reads_more_experts_for_more_streams(tmp_path):
    reads = reads_of(tmp_path, "qwen3-30b-a3b", "-tp 8")
    # It has 3.3B active parameters and 30.5B in all, of which 0.3B are embeddings.
    assert [reads.bytes_per_step(streams, 0) / 2e9 for streams in (1, 256)] == pytest.approx([3.04, 30.2], rel=0.01)
    # Its 4 KV heads are on 8 GPUs twice.
    assert reads.bytes_per_step(1, 1) - reads.bytes_per_step(1, 0) == pytest.approx(2 * 48 * 2 * 4 * 128 * 2)


@pytest.mark.parametrize("args", ["-dp 2", "--kv-cache-dtype nvfp4", "--quantization fp8"])
def test_flags_with_unknown_reads_give_no_figure(tmp_path, args):
    assert reads_of(tmp_path, "qwen3-30b-a3b", args) is None


def test_an_export_is_read_from_its_own_headers(llama_8b, tmp_path):
    folder = write_real_shape(tmp_path, "llama-8b", quantization_config={"quant_algo": "FP8"})
    files = {path.name: StoredFile(path, path.stat().st_size, "") for path in folder.iterdir()}
    reads = vllm.count_decode_reads(Export("m", "FP8", folder, files), Profile())
    assert reads.bytes_per_step(1, 576) == llama_8b.bytes_per_step(1, 576)


def test_a_ggufs_experts_are_found_by_name(tmp_path):
    metadata, shapes = uniform(1)
    shapes = {name: shape for name, shape in shapes.items() if "ffn_" not in name}
    shapes |= {f"blk.0.ffn_{part}_exps.weight": (256, 256, 16) for part in ("up", "gate", "down")}
    path = write_header(tmp_path / "m.gguf", "llama", metadata | {"expert_count": 16, "expert_used_count": 2}, shapes)
    reads = llama_cpp.count_decode_reads(GgufArtifact("m", "F16", (StoredFile(path, 1, str(path)),)), Profile())
    assert reads.bytes_per_step(999, 0) - reads.bytes_per_step(1, 0) == pytest.approx(14 * 3 * 256 * 256 * 2)


@pytest.mark.parametrize(
    ("names", "gb_s"),
    [
        (["NVIDIA H100 80GB HBM3"] * 2, 3350),
        (["NVIDIA H100 PCIe"], None),
        (["NVIDIA A100-SXM4-40GB"], None),
        (["NVIDIA L4"], None),
        (["NVIDIA H100 80GB HBM3", "NVIDIA B200"], None),
        ([], None),
    ],
)
def test_a_bandwidth_is_never_guessed(names, gb_s):
    with simulate_gpus(*(gpu(name, 80) for name in names)):
        assert find_bandwidth(range(len(names))) == (gb_s and gb_s * 1e9)


def test_the_share_leaves_out_other_prompts_prefill_and_streams_that_have_ended(llama_8b):
    def stream(first, last):
        return Timing(0, (first, last), 512, 0, 101)

    share = BandwidthLimit(llama_8b, 3350e9).share_of([stream(0.1, 0.5), stream(1, 6), stream(5, 6)])
    assert share == pytest.approx(100 * llama_8b.bytes_per_step(2, 562) / 3350e9)


@pytest.mark.parametrize(
    ("offloaded", "speculative", "has_share"),
    [(1.0, None, True), (0.5, None, False), (1.0, Speculative(mode="n", method="ngram", tokens=3), False)],
)
def test_the_figures_go_by_the_gpus_that_the_server_used(
    store, llama_8b, monkeypatch, offloaded, speculative, has_share
):
    server = FakeServer(type("Weights", (), {"name": "m"}), Profile(speculative=speculative))
    server.gpu_use, server.gpus_in_use = lambda: (2, offloaded), lambda: (0, 1)
    server.decode_reads = lambda: replace(llama_8b, tensor_parallel=2)
    monkeypatch.setattr(other_load, "idle_gpu_share", lambda _: 0)
    settings = BenchmarkSettings(prompt_tokens=64, output_tokens=16, max_repeats=2, streams=2, prompt_lengths=())
    benchmark = Benchmark(store, server, settings)
    with simulate_machine("8xh100"):
        benchmark.run()
    speed, point = benchmark.speed, benchmark.speed.sweep[-1]
    assert speed.decode_tokens_per_s_per_gpu == speed.decode_tokens_per_s / 2
    assert (point.streams, point.output_tokens_per_s_per_gpu) == (2, point.output_tokens_per_s / 2)
    assert make_tables(speed)[1][-1][2:4] == ["2", f"{point.output_tokens_per_s_per_gpu:,.1f}"]
    assert ("bandwidth_share" in speed.model_dump(), "bandwidth" in describe_gpus(speed)) == (has_share, has_share)
    if has_share:
        assert speed.bandwidth_share == pytest.approx(speed.decode_tokens_per_s * 15.02e9 / 6700e9, rel=0.01)
