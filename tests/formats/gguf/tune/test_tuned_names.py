"""How a tuned GGUF is asked for, and how a downloader's tool finds its file."""

import subprocess
from pathlib import Path

import pytest

from quantship.core.errors import InputError
from quantship.core.process import tool_environment
from quantship.formats.gguf.checks.precision import parse_bits_from_name
from quantship.formats.gguf.tune.tune import make_file_label
from quantship.pipeline.plan import make_plan
from quantship.recipe.model import Recipe
from quantship.recipe.profile import profiles_for
from quantship.source.gguf import model_of
from quantship.stages.fidelity.limits import read_recipe_limits
from tests.support.files import checkpoint_files, write_files
from tests.support.hub import FakeHub

TUNED = "tuned:Q4_K_M"


def name_of(variant, release, **options):
    return f"m-{make_file_label(variant, release, **options).format(bits='4.85bpw')}.gguf"


@pytest.fixture
def source(tmp_path):
    write_files(tmp_path / "m", checkpoint_files())
    return str(tmp_path / "m")


@pytest.mark.parametrize("is_repaired", [False, True])
@pytest.mark.parametrize(("variant", "release"), [(TUNED, []), (TUNED, ["Q4_K_M"]), ("tuned:3.5GiB", [])])
def test_every_form_of_the_name_states_the_bits(variant, release, is_repaired):
    assert parse_bits_from_name(Path(name_of(variant, release, is_repaired=is_repaired))) == 4.85


def test_the_models_name_is_read_back_from_a_tagged_file():
    assert model_of(Path(name_of(TUNED, []))) == "m"


@pytest.mark.real
@pytest.mark.parametrize(
    ("release", "tag", "wanted"),
    [
        (["tuned:Q3_K_M", TUNED], ":Q4_K_M", TUNED),
        (["tuned:Q3_K_M", TUNED], "", TUNED),
        ([TUNED, "Q4_K_M"], ":Q4_K_M", "Q4_K_M"),
        (["Q4_K_M", TUNED], ":tuned-q4km", TUNED),
    ],
)
def test_llama_server_downloads_the_file_that_a_tag_stands_for(llama, tmp_path, release, tag, wanted):
    names = {each: name_of(each, release) if ":" in each else f"m-{each}.gguf" for each in release}
    with FakeHub() as hub:
        hub.push("acme/m-GGUF", {name: variant.encode() for variant, name in names.items()})
        env = tool_environment({"MODEL_ENDPOINT": hub.url, "LLAMA_CACHE": str(tmp_path), "HOME": str(tmp_path)})
        # The server ends when it finds that the file is no model.
        command = [llama.tool("llama-server"), "-hf", f"acme/m-GGUF{tag}", "--port", "0"]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert [path.name for path in tmp_path.rglob("*.gguf")] == [names[wanted]], done.stderr


@pytest.mark.parametrize(
    ("name", "pointer"),
    [("Q4_K_L", "Q4_K_M"), ("UD-Q4_K_XL", "Q4_K_M"), ("Q6_K_L", "Q6_K"), ("UD-Q8_K_XL", "Q8_0"), ("UD-IQ1_M", "Q2_K")],
)
def test_a_publishers_mix_points_to_the_tuned_type(source, name, pointer):
    with pytest.raises(InputError, match="publisher's name") as refusal:
        make_plan(source, quants=[name])
    assert f"Use tuned:{pointer} " in refusal.value.next_step


def test_tune_tunes_each_variant_that_has_a_tuned_form(source):
    plan = make_plan(source, quants=["q4", TUNED, "BF16", "IQ2_XS", "NVFP4", "FP8"], tune=True)
    assert plan.variants.names == plan.recipe.variants == (TUNED, "BF16", "IQ2_XS", "tuned:NVFP4", "FP8")
    defaults = make_plan(source, tune=True)
    assert defaults.variants.names == tuple(f"tuned:{name}" for name in make_plan(source).variants.names)
    assert defaults.variants.are_defaults


def test_a_recipes_settings_for_a_type_hold_for_its_tuned_form():
    limits = {"Q4_K_M": {"max_kld": 0.1, "max_kld_p99": 1}, TUNED: {"max_kld": 0.05}}
    serve = {"vllm": {"overrides": [{"variants": ["NVFP4"], "env": {"KERNEL": "fp4"}}]}}
    recipe = Recipe(gate={"limits_by_variant": limits}, serve=serve)
    assert read_recipe_limits(TUNED, recipe.gate) == {"max_kld": 0.05, "max_kld_p99": 1}
    envs = [next(profiles_for(recipe.serve.vllm, name, None)).env for name in ("tuned:NVFP4:6bpw", "FP8")]
    assert ["KERNEL" in env for env in envs] == [True, False]
