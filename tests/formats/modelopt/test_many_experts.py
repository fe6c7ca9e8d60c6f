"""A mixture of hundreds of experts: the text that it gets, and the scales of the experts that no token reaches."""

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from quantship.api.estimates import Forecast
from quantship.core.process import tool_environment
from quantship.core.store import Store
from quantship.corpus.documents import built_in_documents
from quantship.corpus.text import gather_documents, render_corpus
from quantship.formats.modelopt import build, calibration_text
from quantship.formats.modelopt.audit.audit import audit
from quantship.formats.modelopt.calibration_text import Writing, list_prompts, may_extend, plan_writing
from quantship.formats.modelopt.estimate import estimate_cost
from quantship.formats.modelopt.export import read_headers
from quantship.formats.modelopt.layers import list_warnings
from quantship.memory.machines import machine_for
from quantship.recipe.model import Recipe
from quantship.registry import FORMATS
from quantship.source.checkpoint import fetch_checkpoint
from quantship.source.source import resolve_source
from quantship.source.tensors import read_shapes
from tests.support.real_shapes import write_real_shape
from tests.support.tiny import many_experts_checkpoint

NVFP4_MAX = 6 * 448


@pytest.fixture
def open_shape(tmp_path):
    return lambda name, **changes: resolve_source(str(write_real_shape(tmp_path, name, **changes)), Recipe().source)


def test_only_a_model_with_many_experts_and_quantized_inputs_gets_more_text(open_shape):
    dense, sparse, recipe = open_shape("llama-8b"), open_shape("qwen3-30b-a3b"), Recipe()
    assert not may_extend("NVFP4", dense, recipe, 1024)
    assert may_extend("NVFP4", sparse, recipe, recipe.calibration.tokens)
    assert not may_extend("NVFP4", sparse, recipe, 4096 * 128 // 8)
    weights_only = Recipe(modelopt={"scheme": "W4A16"})
    assert [may_extend(variant, sparse, weights_only, 1024) for variant in ("NVFP4", "FP8")] == [False, True]


def test_the_text_grows_with_the_experts_up_to_the_recipes_limit(open_shape):
    small, large, machine = open_shape("qwen3-30b-a3b"), open_shape("laguna-s-2.1"), machine_for("8xh100")
    for source, tokens in ((small, 4096 * 128 // 8), (large, 4096 * 256 // 10)):
        writing = plan_writing(source, Recipe(), machine)
        assert writing.most_tokens == tokens <= writing.tokens
    assert plan_writing(large, Recipe(modelopt={"max_calibration_tokens": 50_000}), machine).most_tokens == 50_000


def test_a_model_that_no_gpu_holds_is_read_a_bounded_number_of_times(open_shape, monkeypatch):
    source, machine = open_shape("laguna-s-2.1"), machine_for("h100")
    writing = plan_writing(source, Recipe(), machine)
    assert 0 < writing.batches * writing.new_tokens * calibration_text.count_streamed_bytes(source, machine) <= 4e12
    assert list_warnings("NVFP4", source, Recipe(), machine) == []
    monkeypatch.setattr(calibration_text, "_MOST_READ_BYTES", 1e12)
    assert plan_writing(source, Recipe(), machine).batches == 0
    assert "too large to write" in list_warnings("NVFP4", source, Recipe(), machine)[0]


def test_the_plan_counts_the_making_of_the_text_once(open_shape):
    source = open_shape("qwen3-30b-a3b")
    shapes = read_shapes(source)

    def estimate(variants, **settings):
        sizes = dict.fromkeys(("BF16", *variants), source.weight_bytes)
        forecast = Forecast(
            source, Recipe(modelopt={"method": "max", **settings}), machine_for("h100"), variants, shapes, sizes, True
        )
        return [estimate_cost(variant, forecast).seconds["modelopt"] for variant in variants]

    (without,), (alone,) = estimate(["NVFP4"], max_calibration_tokens=1024), estimate(["NVFP4"])
    first, second = estimate(["NVFP4", "FP8"])
    assert without < min(first, second) < without + 60 < max(first, second) == alone


def test_prompts_are_seeded_varied_and_not_from_the_evaluation_text():
    first, second = batches = list_prompts(Writing(2, 128, 128, 0))
    assert batches == list_prompts(Writing(2, 128, 128, 0))
    assert len(set(first)) == 128
    assert len({*first, *second}) > 230
    assert len({ord(max(prompt)) >> 8 for prompt in first}) > 10
    evaluation = json.dumps(built_in_documents("evaluation"), ensure_ascii=False)
    assert not [prompt for prompt in list_prompts(Writing(1, 4096, 1, 0))[0] if prompt in evaluation]


@pytest.fixture(scope="module")
def made(modelopt, tmp_path_factory):
    """The given text has two chunks, and the model may write ten more."""
    folder = tmp_path_factory.mktemp("many")
    (text := folder / "text.txt").write_text("The sky is blue, and the grass is green. " * 100)
    settings = {"calibration": {"file": text, "tokens": 1024}, "modelopt": {"max_calibration_tokens": 12 * 512}}
    store, recipe = Store(folder / "home"), Recipe.model_validate({"variants": ["NVFP4"], **settings})
    checkpoint = fetch_checkpoint(store, resolve_source(str(many_experts_checkpoint(folder, modelopt)), recipe.source))
    corpus = render_corpus(store, modelopt, checkpoint, recipe, gather_documents(store, recipe, FORMATS))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calibration_text, "_MOST_NEW_TOKENS", 16)
        export = build.quantize(store, modelopt, checkpoint, corpus, recipe, "NVFP4")
        yield SimpleNamespace(store=store, recipe=recipe, checkpoint=checkpoint, corpus=corpus, export=export)


@pytest.mark.real
@pytest.mark.long
class TestUnreachedExperts:
    def test_the_export_passes_the_audit_with_a_note_on_its_coverage(self, made, modelopt):
        facts = build.describe_calibration(made.export)
        assert (facts["tokens"], facts["generated_tokens"], facts["experts"]) == (12 * 512, 10 * 512, 512)
        assert 256 < facts["experts_reached"] <= 512 - 16
        assert facts["forced_experts"] >= 512 - facts["experts_reached"]
        (finding,) = audit(made.store, modelopt, made.export, made.checkpoint)
        assert (finding.check, finding.severity) == ("experts", "warning")
        assert f"{512 - facts['experts_reached']} of 512 experts saw none of 6,144" in finding.message

    def test_no_expert_clips_when_it_is_forced_to_run_on_other_text(self, made, modelopt):
        script = Path(__file__).with_name("force_experts.py")
        command = [modelopt.python, script, made.checkpoint.folder, made.corpus.evaluation.file.path]
        peaks = json.loads(subprocess.run(command, env=tool_environment(), check=True, capture_output=True).stdout)
        tensors = read_headers(made.export).tensors
        shares = {name: peak / NVFP4_MAX / tensors[f"{name}.input_scale"].values() for name, peak in peaks.items()}
        assert len(shares) == 2 * 512
        assert 0.2 < max(share for name, share in shares.items() if "down" in name) <= max(shares.values()) <= 1
        # The scale of the experts that the router chooses would have clipped the others.
        down = [peaks[f"model.layers.0.mlp.experts.{index}.down_proj"] for index in range(256)]
        assert min(down[-8:]) > 4 * max(down[:-8])

    def test_the_text_is_the_same_with_no_memory_to_keep_a_layer_in(self, made, modelopt, store, monkeypatch):
        kept = build.extend_text(made.store, modelopt, made.checkpoint, made.corpus, made.recipe)
        assert made.store.runs[-1].reused
        monkeypatch.setattr(build, "free_memory_bytes", lambda: 1)
        assert build.extend_text(store, modelopt, made.checkpoint, made.corpus, made.recipe).sha256 == kept.sha256
