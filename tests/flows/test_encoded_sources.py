"""Sources with stacked experts, or in FP8 or MXFP4, with the real ModelOpt, converter, transformers and vLLM."""

import hashlib
import json
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from quantship.api.formats import Context
from quantship.core.errors import UnsupportedError
from quantship.core.process import tool_environment
from quantship.core.store import Store
from quantship.corpus.text import gather_documents
from quantship.engines.llama_cpp import source_logits
from quantship.formats.gguf.artifact import read_contents
from quantship.formats.gguf.format import GGUF
from quantship.formats.modelopt.build import quantize
from quantship.formats.modelopt.export import read_headers
from quantship.formats.modelopt.format import CHECKPOINT
from quantship.formats.modelopt.layers import get_fusion_group, removed_from_vllm
from quantship.formats.modelopt.tuned import choose_layout, list_choices
from quantship.pipeline.build import load_checkpoint
from quantship.recipe.model import Recipe
from quantship.registry import FORMATS
from quantship.source.dequantize import dequantize_checkpoint
from quantship.source.mends import open_source
from quantship.source.safetensors_file import read_tensors
from quantship.source.tensors import read_shapes
from tests.support.tiny import encoded_checkpoints

pytestmark = [pytest.mark.real, pytest.mark.long]
QUANTIZED = ("fp8-block", "fp8-tensor", "fp8-channel", "mxfp4")
# Each with the layers to leave unquantized.
EXPORTED = {
    "granite": ["layers.1"],
    "granite-hybrid": [],
    "falcon-h1": [],
    "mixtral": [],
    "deepseek-v3": [],
    "lfm2": ["layers.1.feed_forward.w1"],
    "zamba2": ["layers.0", "layers.3"],
    "llama4": ["layers.1"],
    "qwen3-vl-moe": [],
    "fp8-block": [],
}


@pytest.fixture(scope="module")
def folder(llama, modelopt, tmp_path_factory):
    return encoded_checkpoints(tmp_path_factory.mktemp("encoded"), modelopt)


@pytest.fixture(scope="module")
def open_model(folder):
    """Return a function that gives a model's Context. All the models share a tokenizer, and so their texts."""
    store = Store(folder / "home")

    def load(name):
        settings = {"calibration": {"tokens": 1024}, "modelopt": {"exclude": EXPORTED.get(name, [])}}
        context = Context(store, Recipe.model_validate({"variants": ["NVFP4"], **settings}))
        source = open_source(str(folder / name), context.recipe.source)
        return replace(context, checkpoint=load_checkpoint(context, source))

    first = load("mixtral")
    corpus = GGUF.render_corpus(first, gather_documents(store, first.recipe, FORMATS))
    return lambda name: replace(load(name), corpus=corpus)


@pytest.mark.parametrize("name", QUANTIZED)
def test_the_copy_has_the_bytes_that_torch_computes(folder, open_model, name):
    context = open_model(name)
    ours = read_tensors([dequantize_checkpoint(context.store, context.checkpoint).path("model.safetensors")])
    theirs = read_tensors([folder / f"{name}.safetensors"])
    assert ours.keys() == theirs.keys()
    assert [key for key in ours if not ours[key].equals(theirs[key])] == []


@pytest.mark.parametrize("name", QUANTIZED)
def test_the_baseline_is_compared_with_transformers(open_model, llama, monkeypatch, name):
    monkeypatch.setattr(source_logits, "_CHANCE_SHARE", 100)  # a random model predicts no better than chance
    context = open_model(name)
    text = replace(context.corpus.evaluation, chunks=2, chunk_tokens=128)
    result = source_logits.compare_with_source(
        context.store, llama, context.checkpoint, GGUF.convert(context), text, allow_code=False
    )
    assert result.notes == []
    assert result.fidelity.kld < 0.005


def export_of(context):
    return CHECKPOINT.build("NVFP4", context).artifact


def mixed_export_of(context):
    """Export with every scheme that tuning may choose, in turns."""
    checkpoint = dequantize_checkpoint(context.store, context.checkpoint)
    groups = list_choices(
        "tuned:NVFP4", checkpoint.source, read_shapes(checkpoint.on_disk), context.recipe.modelopt
    ).groups
    schemes = {group: group.options[number % len(group.options)] for number, group in enumerate(groups)}
    layout = {unit: scheme for group, scheme in schemes.items() for unit in group.units if scheme != "BF16"}
    tools = context.store, CHECKPOINT.toolchain(context)
    export = quantize(*tools, context.checkpoint, context.corpus, context.recipe, "tuned:NVFP4", layout)
    assert layout.items() <= read_headers(export).declared.layers.items()
    return export


@pytest.mark.parametrize("make", [export_of, mixed_export_of])
@pytest.mark.parametrize("name", EXPORTED)
def test_an_export_passes_the_audit_and_is_repacked(open_model, name, make):
    context = open_model(name)
    export = make(context)
    assert list(CHECKPOINT.inspect(export, context).notes) == []
    # llama.cpp cannot stack Llama 4's unquantized experts again, and has no Zamba2.
    if name not in ("llama4", "zamba2"):
        assert "NVFP4" in read_contents(CHECKPOINT.make_proxy(export, context)).type_shares


@pytest.mark.parametrize("name", ["granite-hybrid", "llama4", "zamba2"])
def test_stacked_experts_and_shared_blocks_are_emulated(open_model, modelopt, name):
    context = open_model(name)
    text = replace(context.corpus.evaluation, chunks=2, chunk_tokens=128)
    context = replace(context, corpus=replace(context.corpus, evaluation=text))
    export = export_of(context)
    emulation = CHECKPOINT.make_emulator(export, context)(modelopt, None)
    groups = {re.sub(r"(?<=experts\.)\d+", "*", get_fusion_group(each)) for each in read_headers(export).quantized}
    assert emulation.input_peaks.keys() == groups
    # The export is decoded from its files and the control is rounded from the source, so a misplaced matrix shows.
    assert emulation.control.kld > 1e-4
    # Compensation makes the export the better of the two.
    assert 0.4 * emulation.control.kld < emulation.fidelity.kld < 1.3 * emulation.control.kld


@pytest.mark.parametrize("make", [export_of, mixed_export_of])
def test_vllm_fills_every_parameter_and_puts_each_expert_in_its_place(open_model, vllm, tmp_path, make):
    exports = {str(export.folder): export for export in map(make, map(open_model, EXPORTED))}
    script = Path(__file__).parent / "load_in_vllm.py"
    command = [vllm.python, script, tmp_path / "result.json", *exports]
    done = subprocess.run(command, env=tool_environment({"HOME": str(tmp_path)}), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    for path, loaded in json.loads((tmp_path / "result.json").read_bytes()).items():
        assert loaded["unfilled"] == [], path
        assert set(loaded["codes"].values()) == hash_stacks(read_headers(exports[path]).quantized), path


def test_transposed_experts_are_refused_before_the_estimate(open_model, modelopt):
    with pytest.raises(UnsupportedError, match="stores its experts transposed"):
        choose_layout(open_model("llama4"), modelopt, "tuned:NVFP4")


def hash_stacks(quantized):
    """Hash each layer's experts as vLLM stacks them: gate and up in one tensor, and down in another."""
    stacks = {}
    for module in sorted(quantized):
        if quantized[module].dtype == "U8" and (match := re.fullmatch(r"(.*\.experts)\.\d\.(\w+)", module)):
            stack = stacks.setdefault((match[1], match[2] in ("down_proj", "w2")), hashlib.sha256())
            stack.update(quantized[module].stored().tobytes())
    return {stack.hexdigest() for stack in stacks.values()}


def test_the_list_of_removed_models_is_that_of_the_locked_vllm(vllm):
    (path,) = vllm.python.parent.parent.glob("lib/*/site-packages/vllm/model_executor/models/registry.py")
    table = re.search(r"^_PREVIOUSLY_SUPPORTED_MODELS = (.*?)^}", path.read_text(), re.MULTILINE | re.DOTALL)[1]
    assert removed_from_vllm() == dict(re.findall(r'"(\w+)": "([\d.]+)"', table))
