import functools
from dataclasses import replace

import numpy as np
import pytest

from quantship.formats.modelopt.audit.audit import audit
from quantship.recipe.model import ModelOptSettings, SourceSettings
from quantship.source.checkpoint import fetch_checkpoint
from quantship.source.safetensors_file import read_tensors
from quantship.source.source import resolve_source
from tests.support.exports import EditableExport, make_export

pytestmark = pytest.mark.real

ATTENTION = "backbone.layers.2.mixer"
Q, OUT = f"{ATTENTION}.q_proj", f"{ATTENTION}.o_proj"
EXPERT = "backbone.layers.1.mixer.experts.5.up_proj"
DENSE = "model.layers.0.mlp"
BIAS = "model.layers.2.mlp.experts.e_score_correction_bias"


@pytest.fixture(scope="module")
def exports(modelopt, tiny):
    return functools.cache(lambda case: make_export(case, modelopt, tiny))


@pytest.fixture
def findings_after(exports, store, modelopt, tmp_path):
    def run(case, damage_tensors=None, damage_files=None, has_source=True):
        copy = EditableExport(exports(case).export, tmp_path / "copy")
        if damage_tensors:
            damage_tensors(copy)
            copy.save_tensors()
        if damage_files:
            damage_files(copy)
        findings = audit(store, modelopt, copy.export(), exports(case).checkpoint if has_source else None)
        assert not any(str(tmp_path.parent) in finding.message for finding in findings)
        return {finding.check: finding.message for finding in findings if finding.severity == "error"}

    return run


def fill(name, value, where=...):
    return lambda copy: copy[name].__setitem__(where, value)


def multiply(name, factor):
    return lambda copy: np.multiply(copy[name], factor, out=copy[name])


def drop(prefix):
    return lambda copy: copy.drop(prefix)


def put(name, dtype, codes):
    return lambda copy: copy.tensors.update({name: (dtype, codes)})


def narrow(name):
    return lambda copy: put(name, "BF16", ((copy[name].view("u4") + 0x8000) >> 16).astype("u2"))(copy)


def swap_nibbles(copy):
    codes = copy[f"{OUT}.weight"]
    codes[...] = (codes << 4) | (codes >> 4)


def quantize_mtp(copy):
    for name in ("weight", "weight_scale", "weight_scale_2", "input_scale"):
        copy.tensors[f"mtp.layers.0.mixer.o_proj.{name}"] = copy.tensors[f"{OUT}.{name}"]


def append(name):
    return lambda copy: (copy.folder / name).write_bytes((copy.folder / name).read_bytes() + b"\n")


def write(name, data):
    return lambda copy: (copy.folder / name).write_bytes(data)


def remove(name):
    return lambda copy: (copy.folder / name).unlink()


def cut_short(copy):
    path = copy.folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])


@pytest.mark.parametrize("case", ["w4a4", "w4a16", "fp8"])
def test_a_healthy_export_has_no_findings(exports, store, modelopt, case):
    assert audit(store, modelopt, exports(case).export, exports(case).checkpoint) == []


TENSOR_DAMAGE = {
    "tensor dropped": ("w4a4", drop("backbone.norm_f"), {"tensors"}, "backbone.norm_f.weight"),
    "expert dropped": ("w4a4", drop(EXPERT), {"tensors"}, EXPERT),
    "tensor added": ("w4a4", put("extra.bias", "F32", np.ones(2, "f4")), {"tensors"}, "extra.bias"),
    "wrong shape": ("w4a4", put("backbone.norm_f.weight", "F32", np.ones(2, "f4")), {"tensors"}, "shape"),
    "MTP dropped": ("w4a4", drop("mtp."), {"mtp_and_vision"}, "mtp.layers.0"),
    "MTP quantized": ("w4a4", quantize_mtp, {"mtp_and_vision", "exclude_list", "weights"}, "mtp.layers.0"),
    "scale missing": ("w4a4", drop(f"{OUT}.weight_scale_2"), {"scales"}, "missing"),
    "input scale missing": ("w4a4", drop(f"{OUT}.input_scale"), {"scales"}, "missing"),
    "scale infinite": ("w4a4", fill(f"{OUT}.input_scale", np.inf), {"scales"}, "finite"),
    "scale negative": ("w4a4", multiply(f"{OUT}.weight_scale_2", -1), {"scales"}, "positive"),
    "one block scale zero": ("w4a4", fill(f"{OUT}.weight_scale", 0, (3, 1)), {"scales"}, "positive"),
    "one block scale NaN": ("w4a4", fill(f"{OUT}.weight_scale", 0x7F, (3, 1)), {"scales"}, "finite"),
    "block scales misshapen": ("w4a4", put(f"{OUT}.weight_scale", "F8_E4M3", np.ones(4, "u1")), {"scales"}, "shape"),
    "FP8 scale NaN": ("fp8", fill(f"{DENSE}.up_proj.weight_scale", np.nan), {"scales"}, "finite"),
    "q/k/v weight scales": ("w4a4", multiply(f"{Q}.weight_scale_2", 1.01), {"fused_scales"}, "q_proj/k_proj/v_proj"),
    "q/k/v input scales": ("w4a4", multiply(f"{Q}.input_scale", 2), {"fused_scales"}, "input_scale"),
    "gate/up scales": ("w4a16", multiply(f"{DENSE}.up_proj.weight_scale_2", 1.01), {"fused_scales"}, "gate_proj/up"),
    "expert's input scale missing": ("w4a4", drop(f"{EXPERT}.input_scale"), {"experts"}, EXPERT),
    "expert's input scale zero": ("w4a4", fill(f"{EXPERT}.input_scale", 0), {"experts"}, EXPERT),
    "KV scale missing": ("w4a4", drop(f"{ATTENTION}.v_proj.v_scale"), {"kv_scales"}, "v_scale"),
    "KV scale zero": ("w4a4", fill(f"{ATTENTION}.k_proj.k_scale", 0), {"kv_scales"}, "k_scale"),
    "KV scale per head": ("w4a4", put(f"{ATTENTION}.k_proj.k_scale", "F32", np.ones(2, "f4")), {"kv_scales"}, "scalar"),
    "F32 bias narrowed": ("w4a16", narrow(BIAS), {"weights"}, BIAS),
    "nibbles swapped": ("w4a4", swap_nibbles, {"weights"}, OUT),
    "global scale a fifth off": ("w4a4", multiply(f"{OUT}.weight_scale_2", 1.2), {"weights"}, OUT),
    "global scale far too small": ("w4a4", multiply(f"{OUT}.weight_scale_2", 1e-4), {"weights"}, OUT),
    "one row lost": ("w4a4", fill("backbone.layers.0.mixer.in_proj.weight", 0, 7), {"weights"}, "1 of 292"),
    "FP8 with the error of NVFP4": ("fp8", multiply(f"{DENSE}.up_proj.weight_scale", 1.08), {"weights"}, "up_proj"),
    "FP8 weight NaN": ("fp8", fill(f"{DENSE}.up_proj.weight", 0x7F, (0, 0)), {"weights"}, "NaN or infinite"),
    "embedding changed": ("w4a4", fill("backbone.embeddings.weight", 0, 40_000), {"weights"}, "backbone.embeddings"),
}


@pytest.mark.parametrize("name", TENSOR_DAMAGE)
def test_damage_to_tensors_is_found_by_its_rule(findings_after, name):
    case, damage, checks, words = TENSOR_DAMAGE[name]
    errors = findings_after(case, damage)
    assert errors.keys() == checks
    assert all(words in message for message in errors.values())


FILE_DAMAGE = {
    "quantized layer listed": (lambda copy: copy.edit_exclusions(lambda names: names.append(OUT)), "exclude_list"),
    "kept layer unlisted": (lambda copy: copy.edit_exclusions(lambda names: names.remove("mtp*")), "exclude_list"),
    "two lists": (
        lambda copy: copy.edit_json("hf_quant_config.json", lambda c: c["quantization"]["exclude_modules"].pop()),
        "exclude_list",
    ),
    "tokenizer rewritten": (append("tokenizer_config.json"), "tokenizer"),
    "tokenizer missing": (remove("tokenizer.json"), "tokenizer"),
    "tokenizer file added": (write("added_tokens.json", b"{}"), "tokenizer"),
    "template changed": (append("chat_template.jinja"), "chat_template"),
    "generation config emptied": (write("generation_config.json", b"{}"), "generation_config"),
    "config changed": (lambda copy: copy.edit_json("config.json", lambda c: c.pop("layer_norm_epsilon")), "config"),
    "weights private": (lambda copy: (copy.folder / "model.safetensors").chmod(0o600), "file_modes"),
    "weights cut short": (cut_short, "file"),
    "weights missing": (remove("model.safetensors"), "file"),
    "header of another form": (write("model.safetensors", (8).to_bytes(8, "little") + b'{"a": 1}'), "file"),
    "config missing": (remove("config.json"), "file"),
    "declaration unreadable": (write("hf_quant_config.json", b"[1"), "file"),
    "stale index": (write("model.safetensors.index.json", b'{"weight_map": {"a": "absent.safetensors"}}'), "file"),
}


@pytest.mark.parametrize("name", FILE_DAMAGE)
def test_damage_to_files_is_found_by_its_rule(findings_after, name):
    damage, check = FILE_DAMAGE[name]
    assert findings_after("w4a4", damage_files=damage).keys() == {check}


def test_a_declaration_that_vllm_refuses_is_rejected(findings_after):
    def damage(copy):
        copy.edit_json("config.json", lambda config: config["quantization_config"].update(quant_method="gptq"))

    assert findings_after("w4a16", damage_files=damage).keys() == {"declaration"}


def test_a_lost_mtp_file_is_rejected(findings_after):
    assert "mtp.layers.0" in findings_after("w4a16", damage_files=remove("mtp.safetensors"))["mtp_and_vision"]


def test_a_fused_layer_quantized_in_part_is_rejected(exports, findings_after):
    source = read_tensors([exports("w4a4").checkpoint.folder / "model.safetensors"])

    def restore_q(copy):
        copy.drop(Q)
        copy.tensors[f"{Q}.weight"] = ("BF16", source[f"{Q}.weight"].stored())
        copy.edit_exclusions(lambda names: names.append(Q))

    assert "only in part" in findings_after("w4a4", restore_q)["exclude_list"]


def test_the_rules_for_scales_need_no_source(findings_after):
    assert findings_after("w4a4", multiply(f"{Q}.weight_scale_2", 2), has_source=False).keys() == {"fused_scales"}


def test_experts_that_calibration_missed_pass_with_a_warning(exports, store, modelopt):
    (finding,) = audit(store, modelopt, exports("capped").export, exports("capped").checkpoint)
    assert (finding.check, finding.severity) == ("experts", "warning")
    assert "of 16 experts saw none of 1,536 calibration tokens" in finding.message
    assert "modelopt.max_calibration_tokens" in finding.message


def test_a_layer_that_saw_no_token_is_rejected_unless_the_recipe_allows_it(exports, store, modelopt):
    export = exports("capped").export
    calibration = export.calibration.model_copy(update={"uncalibrated_experts": export.calibration.unreached_experts})
    lenient = replace(modelopt, settings=ModelOptSettings(allow_unreached_experts=True))
    for toolchain, severity in ((modelopt, "error"), (lenient, "warning")):
        (finding,) = audit(store, toolchain, replace(export, calibration=calibration), None)
        assert (finding.check, finding.severity) == ("experts", severity)
        assert "no calibration token reached their layer" in finding.message
    assert [run.reused for run in store.runs] == [False, True]


def test_a_source_with_stacked_experts_is_compared_expert_by_expert(exports, store, modelopt, tmp_path):
    export, checkpoint = exports("w4a16").export, exports("w4a16").checkpoint
    source = EditableExport(replace(export, folder=checkpoint.folder), tmp_path / "source")
    experts = "model.layers.2.mlp.experts"
    gate, up = (np.stack([source[f"{experts}.{i}.{part}_proj.weight"] for i in range(8)]) for part in ("gate", "up"))
    for index in range(8):
        source.drop((f"{experts}.{index}.gate_proj", f"{experts}.{index}.up_proj"))
    for halves, checks in (((gate, up), []), ((up, gate), ["weights"])):
        source.tensors[f"{experts}.gate_up_proj"] = ("BF16", np.concatenate(halves, axis=1))
        source.save_tensors()
        stacked = fetch_checkpoint(store, resolve_source(str(source.folder), SourceSettings()))
        assert [finding.check for finding in audit(store, modelopt, export, stacked)] == checks
