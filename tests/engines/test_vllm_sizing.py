"""The GPUs, context and sequences that vLLM gets, for real models' shapes on simulated machines."""

import functools

import pytest

from quantship.api.serve import ServeQuestion
from quantship.core.machine import Gpu
from quantship.engines.vllm.command import choose_flags
from quantship.engines.vllm.engine import VLLM
from quantship.engines.vllm.memory import list_tensor_sizes
from quantship.engines.vllm.sizing import count_gate_tokens
from quantship.formats.modelopt.estimate import size_checkpoint
from quantship.memory.machines import machine_for
from quantship.recipe.model import Recipe
from quantship.recipe.profile import Profile, profiles_for
from quantship.serving.server import Needs, Traits, read_source_template
from quantship.source.source import resolve_source
from quantship.source.tensors import read_entries
from quantship.stages.measuring import choose_context_tokens
from tests.support.fake_release import run_cli
from tests.support.real_shapes import write_real_shape

TENSOR, CONTEXT, SEQUENCES = "--tensor-parallel-size", "--max-model-len", "--max-num-seqs"
SHARE, BATCH = "--gpu-memory-utilization", "--max-num-batched-tokens"
# vLLM 0.35's messages.
MAMBA = "ValueError: max_num_seqs (64) exceeds available Mamba cache blocks (51). Each decode sequence requires one"
KV_CACHE = (
    "ValueError: To serve at least one request with the model's max seq len (131072), (16.0 GiB KV cache is needed, "
    "which is larger than the available KV cache memory (5.0 GiB). Based on the available memory, the estimated "
    "maximum model length is {}. "
)
BUSY = (
    "ValueError: Free memory on device cuda:0 (40.2/79.19 GiB) on startup is less than desired GPU memory utilization"
)
HEALTHY = "INFO Free memory on device (78.6/79.19 GiB) on startup. Desired GPU memory utilization is (0.9, 71 GiB).\n"
TOO_LONG = "User-specified max_model_len (131072) is greater than the derived max_model_len (seq_length=4096.0 or"
NO_BLOCKS = "ValueError: No available memory for the cache blocks."
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 896.00 MiB."


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    @functools.cache
    def make(name):
        return resolve_source(str(write_real_shape(tmp_path_factory.mktemp("shape"), name)), Recipe().source)

    return make


@pytest.fixture(scope="module")
def ask(source_of):
    @functools.cache
    def size(name, variant):
        return size_checkpoint(variant, source_of(name), read_entries(source_of(name)), Recipe().modelopt)

    def make(name, gpus, args=None, variant="BF16", **settings):
        recipe, source = Recipe(**settings, **({"serve": {"vllm": {"args": args}}} if args else {})), source_of(name)
        traits = Traits(source.context_tokens, True, source.has_vision, read_source_template(source))
        profile = next(profiles_for(recipe.serve.vllm, variant, None))
        machine = machine_for(gpus) if isinstance(gpus, str) else gpus
        return ServeQuestion(size(name, variant), traits, profile, recipe, machine, Needs(4096))

    return make


def flags(question):
    command = VLLM.plan_server(question)
    assert (command.obstacle, command.warnings) == (None, ())
    return Profile(args=command.args, env=command.env)


@pytest.mark.parametrize(
    ("name", "variant", "gpus", "tensor"),
    [
        ("llama-8b", "BF16", "8xh100", 1),
        ("llama-8b", "BF16", "rtx-4090", 1),
        ("llama-70b", "BF16", "8xh100", 4),
        ("llama-70b", "BF16", "2xh200", 2),
        ("llama-70b", "BF16", "b200", 1),
        ("llama-70b", "NVFP4", "8xh200", 1),
        ("qwen3-30b-a3b", "BF16", "4xrtx-4090", 4),
    ],
)
def test_the_fewest_gpus_are_taken_that_hold_the_gate_and_the_benchmark(ask, name, variant, gpus, tensor):
    chosen = flags(ask(name, gpus, variant=variant))
    assert (chosen.number_of(TENSOR), chosen.args.count(CONTEXT)) == (tensor, 1)
    assert chosen.number_of(CONTEXT) >= 8192 + 128
    assert chosen.number_of(SEQUENCES) >= (16 if "4090" in gpus else 64)


def test_three_gpus_form_a_pipeline(ask):
    assert flags(ask("llama-70b", "3x64GiB")).parallel_sizes() == (1, 3, 1)


def test_a_hybrid_gets_no_more_sequences_than_have_room_for_their_state(ask, source_of):
    question = ask("qwen3.5-27b", "h100")
    state_bytes = 48 * 48 * 128 * 128 * 4
    left_bytes = 0.9 * question.machine.gpus[0].memory_bytes - question.model.layout.weights_bytes
    assert 16 <= flags(question).number_of(SEQUENCES) < left_bytes / state_bytes
    fit = run_cli(
        "fit", source_of("qwen3.5-27b").location, "--engine", "vllm", "--gpus", "h100", "--parallel", 8, "--json"
    )
    assert fit.document["args"][-2:] == [SEQUENCES, "8"]


def test_unified_memory_keeps_room_for_the_host_and_its_compilers(ask, source_of):
    choice = choose_flags(ask("llama-8b", "dgx-spark"))
    assert (choice.flags[SHARE], choice.chosen.env) == (0.8, {"MAX_JOBS": "3"})
    own = flags(ask("llama-8b", "dgx-spark", f"{SHARE} 0.5"))
    assert (own.args.count(SHARE), own.env["MAX_JOBS"]) == (1, "10")
    fit = run_cli("fit", source_of("llama-8b").location, "--engine", "vllm", "--gpus", "dgx-spark", "--json").document
    assert fit["args"][-2:] == [SHARE, "0.8"]


@pytest.mark.parametrize(
    ("name", "gpus", "args", "expected"),
    [
        ("llama-70b", "h100", None, False),
        ("llama-70b", "dgx-spark", None, False),
        ("llama-70b", "4xh100", None, True),
        ("llama-70b", "4xh100", "-tp 1", False),
        ("qwen3.5-27b", "h100", None, True),
        ("qwen3.5-27b", "h100", f"{SEQUENCES} 1024", False),
        ("qwen3.5-27b", "rtx-4090", None, False),
        ("llama-8b", "rtx-4090", None, True),
        ("llama-8b", "rtx-4090", f"{CONTEXT} 128K", False),
    ],
)
def test_the_source_is_served_only_where_its_command_has_room(ask, source_of, name, gpus, args, expected):
    question = ask(name, gpus, args)
    command = VLLM.plan_server(question)
    assert VLLM.can_serve_source(question.recipe, source_of(name), question.machine) == expected
    assert (not command.obstacle and not command.warnings) == expected


@pytest.mark.parametrize("args", ["-tp 8 --max-model-len auto", "--tensor_parallel_size=8 --max-model auto"])
def test_the_recipes_flags_stay_and_the_others_are_chosen_around_them(ask, args):
    question = ask("llama-70b", "8xh100", args)
    choice = choose_flags(question)
    assert (choice.flags.keys() & {TENSOR, CONTEXT}, choice.flags[SEQUENCES]) == (set(), 256)
    served = question.profile.with_chosen(choice.chosen)
    assert (served.args[-len(args.split()) :], served.as_written()) == (tuple(args.split()), question.profile)


def test_flags_that_cannot_fit_are_named(ask):
    assert "need 4 GPUs, and the machine has 1" in VLLM.plan_server(ask("llama-8b", "h100", "-tp 4")).obstacle.cause
    assert "does not divide" in VLLM.plan_server(ask("llama-8b", "3xh100", "-tp 3")).obstacle.cause
    assert f"{TENSOR} 1" in VLLM.plan_server(ask("llama-70b", "8xh100", "-tp 1")).obstacle.cause
    (warning,) = VLLM.plan_server(ask("llama-8b", "rtx-4090", f"{CONTEXT} 131072")).warnings
    assert (f"{CONTEXT} 131072" in warning, "unlikely to start" in warning) == (True, True)


def test_no_sizes_are_chosen_for_a_cpu_a_mig_slice_or_a_config_file(ask):
    mig = machine_for("h100").model_copy(update={"gpus": (Gpu(name="NVIDIA H100 MIG", memory_bytes=None),)})
    for machine in (machine_for("cpu"), mig):
        args = flags(ask("llama-8b", machine, vllm={"parsers": "none"})).args
        assert args == (CONTEXT, "auto", "--enable-prompt-tokens-details")
    assert not choose_flags(ask("llama-8b", "h100", "--config /srv/vllm.yaml")).flags


def test_a_speculative_profile_and_its_plain_one_get_the_same_sizes(ask):
    serving = {"speculative": {"mtp": {"method": "mtp"}}}
    plain = ask("qwen3.5-27b", "8xh100", serve={"vllm": serving})
    _, profile = profiles_for(plain.recipe.serve.vllm, "BF16", None)
    speculative = ServeQuestion(**vars(plain) | {"profile": profile})
    assert choose_flags(plain).flags == choose_flags(speculative).flags


@pytest.mark.parametrize("depth", ["quick", "standard", "soak"])
@pytest.mark.parametrize("name", ["llama-8b", "qwen3.5-27b"])
def test_the_least_context_holds_every_built_in_probe(ask, name, depth):
    question = ask(name, "h100", gate={"depth": depth})
    assert count_gate_tokens(question) >= choose_context_tokens(question.traits, question.recipe.gate)


def test_nvfp4_experts_are_split_only_into_slices_that_every_kernel_takes(ask):
    sizes = [list_tensor_sizes(ask("qwen3-30b-a3b", "h100", variant=name).model, 8) for name in ("BF16", "NVFP4")]
    assert sizes == [[1, 2, 4, 8], [1, 2, 4]]


def test_the_context_stays_within_what_the_config_allows_by_default(tmp_path):
    changes = {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 4096}
    source = resolve_source(str(write_real_shape(tmp_path, "llama-8b", **changes)), Recipe().source)
    model = size_checkpoint("BF16", source, read_entries(source), Recipe().modelopt)
    question = ServeQuestion(model, Traits(131072, False, False), Profile(), Recipe(), machine_for("h100"), None)
    assert flags(question).number_of(CONTEXT) == 4096


@pytest.mark.parametrize(
    ("name", "gpus", "args", "log", "changes"),
    [
        ("qwen3.5-27b", "h100", None, MAMBA, {SEQUENCES: 32}),
        ("llama-8b", "h100", None, KV_CACHE.format(40960), {CONTEXT: 36864}),
        ("llama-8b", "2xh100", None, KV_CACHE.format(1024), {TENSOR: 2, CONTEXT: 8192, SEQUENCES: 64, BATCH: 2048}),
        ("llama-8b", "h100", None, BUSY, {SHARE: 0.48}),
        ("llama-8b", "h100", None, NO_BLOCKS, {CONTEXT: 8192, SEQUENCES: 16, BATCH: 2048}),
        ("llama-8b", "h100", f"{CONTEXT} 64K {BATCH} 8192", OOM, {SEQUENCES: 16}),
        ("llama-8b", "dgx-spark", None, OOM, {CONTEXT: 8192, SEQUENCES: 16, BATCH: 2048, SHARE: 0.7}),
        (
            "llama-8b",
            "h100",
            None,
            TOO_LONG,
            {CONTEXT: 4096},
        ),
        ("llama-8b", "h100", None, HEALTHY + OOM, {CONTEXT: 8192, SEQUENCES: 16, BATCH: 2048}),
        ("llama-8b", "h100", f"{CONTEXT} 64K {BATCH} 8192", TOO_LONG + OOM, {SEQUENCES: 16}),
        ("llama-8b", "h100", f"{SHARE} 0.9", BUSY, None),
        ("llama-70b", "b200", None, BUSY, None),
        ("llama-8b", "h100", f"{CONTEXT} 64K {BATCH} 8192 {SEQUENCES} 64", OOM, None),
        ("llama-8b", "h100", None, "KeyError: 'odd'", None),
    ],
)
def test_a_second_start_changes_only_chosen_flags_and_goes_by_vllms_figures(ask, name, gpus, args, log, changes):
    first = choose_flags(ask(name, gpus, args))
    second = first.after_failure(log)
    assert (second and dict(second.flags.items() - first.flags.items())) == changes


def test_a_killed_start_is_repeated_with_one_compiler(ask):
    second = choose_flags(ask("llama-8b", "rtx-4090")).after_failure("FAILED: [code=137] fused_moe.cuda.o")
    assert second.chosen.env == {"MAX_JOBS": "1"}
