import re

import pytest
import yaml

from quantship.core.errors import InputError
from quantship.core.units import GIB, MIB
from quantship.formats.gguf.tune.goal import Bits, Kld, Size, Stock, parse_goal
from quantship.pipeline.estimate.sizes import estimate_release
from quantship.pipeline.plan import make_plan
from quantship.recipe.variants import canonical_name
from tests.support.files import checkpoint_files, safetensors, write_files

WIDTH, LAYERS = 1024, 8


@pytest.fixture
def source(tmp_path):
    """A checkpoint with half of its weights in rows too narrow for K-quants."""
    shapes = {"model.embed_tokens.weight": [64, WIDTH]}
    for layer in range(LAYERS):
        shapes[f"model.layers.{layer}.mlp.up_proj.weight"] = [96, WIDTH]
        shapes[f"model.layers.{layer}.mlp.down_proj.weight"] = [WIDTH, 96]
    config = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": 8, "intermediate_size": 96}
    files = checkpoint_files(**config, vocab_size=64, max_position_embeddings=65536)
    write_files(tmp_path / "m", files | {"model.safetensors": safetensors(shapes)})
    return str(tmp_path / "m")


def recipe_file(tmp_path, text):
    (tmp_path / "recipe.yaml").write_text(text if isinstance(text, str) else yaml.safe_dump(text))
    return str(tmp_path / "recipe.yaml")


@pytest.mark.parametrize(
    ("typed", "name", "goal"),
    [
        ("Tuned:q3", "tuned:Q3_K_M", Stock("Q3_K_M")),
        ("tuned:iq4-xs", "tuned:IQ4_XS", Stock("IQ4_XS")),
        ("tuned:3.5 gib", "tuned:3.5GiB", Size(7 * GIB // 2)),
        ("tuned:90M", "tuned:90MB", Size(90_000_000)),
        ("tuned:4.5BPW", "tuned:4.5bpw", Bits(4.5)),
        ("tuned:KLD<=0.05", "tuned:kld=0.05", Kld(0.05)),
    ],
)
def test_a_goal_is_parsed_from_loose_spellings(typed, name, goal):
    assert (canonical_name(typed), canonical_name(name), parse_goal(name)) == (name, name, goal)


def test_a_gpu_goal_includes_a_context_length():
    goal = parse_goal(canonical_name("tuned:2xRTX_4090+16gb@32K"))
    assert [gpu.memory_bytes // MIB for gpu in goal.gpus] == [24564, 24564, 16384]  # as NVML reports a 4090
    assert goal.context_tokens == 32768


def test_a_recipes_goals_may_contain_spaces_or_be_mappings(source, tmp_path):
    text = "variants:\n- tuned: q4\n- tuned:3 GiB\n- 'tuned: kld < 0.1, Q8_0'\n"
    text += "tuning: {memory: 4 GiB}\nrepair: {size_allowance: 5%}"
    recipe = make_plan(source, recipe_file(tmp_path, text)).recipe
    assert recipe.variants == ("tuned:Q4_K_M", "tuned:3GiB", "tuned:kld=0.1", "Q8_0")
    assert (recipe.tuning.memory, recipe.repair.size_allowance) == (4 * GIB, 0.05)
    assert recipe.gate.limits_by_variant["tuned:kld=0.1"].max_kld == 0.1


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("tuned:Q3_K_X", "Did you mean tuned:Q3_K_"),
        ("tuned:", "not a valid tuning goal"),
        ("tuned:3.5", "tuned:3.5GiB"),
        ("tuned:BF16", "not a valid tuning goal"),
        ("tuned:FP8", "not a valid tuning goal"),
        ("tuned:kld=0", "not a valid tuning goal"),
        ("tuned:h10@4096", "names h10"),
        ("tuned:cpu@4096", "For a CPU, give a size"),
        ("tuned:h100@", "needs a context length"),
        ("tuned:h100@131072", "exceeds the 65,536"),
        ("tuned:1GiB@65536", "does not fit on the given GPUs"),
        ("tuned:IQ1_S", "cannot be reached"),
    ],
)
def test_a_goal_that_cannot_work_is_refused_at_planning(source, name, words):
    with pytest.raises(InputError, match=words):
        make_plan(source, quants=[name])


@pytest.mark.parametrize("name", ["tuned:0.5MB", "tuned:3bpw"])
def test_the_smallest_size_that_a_refusal_suggests_is_accepted(source, name):
    with pytest.raises(InputError) as refusal:
        make_plan(source, quants=[name])
    offer = re.search(r"Ask for (\S+) or more", refusal.value.next_step)[1]
    (variant,) = estimate_release(make_plan(source, quants=[offer])).variants
    wide, narrow = (64 + LAYERS * 96) * WIDTH, LAYERS * 96 * WIDTH
    assert variant.bits_per_weight == pytest.approx((2.625 * wide + 4.5 * narrow) / (wide + narrow), rel=0.02)


def test_the_plan_estimates_each_goals_size_and_the_cost_of_tuning(source):
    stock = estimate_release(make_plan(source, quants=["Q4_K_M"]))
    plan = estimate_release(make_plan(source, quants=["tuned:Q4_K_M,tuned:1MB,tuned:kld=0.1,tuned:h100@4096"]))
    sizes = [variant.size_bytes for variant in plan.variants]
    assert sizes == [stock.variants[0].size_bytes, 1_000_000, None, plan.baseline_bytes]
    assert (plan.disk_bytes > stock.disk_bytes, "tune" in plan.hours_by_stage) == (True, True)
