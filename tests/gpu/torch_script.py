"""Usage: python -m tests.gpu.torch_script RESULT DEVICE, in a Python with torch and transformers."""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from quantship.formats.tuning.scripts import block_formats, gptq, small_floats
from quantship.source.scripts.layered_model import open_layered

WIDTH, TOKENS = 256, 4096
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 256}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
MODELS = {"llama": {}, "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}}


def compare_rounding(device):
    """Return each type's error in the layer's outputs, as a multiple of the error of rounding on the CPU."""
    weights = torch.randn(64, WIDTH) * 0.05
    inputs = torch.randn(TOKENS, WIDTH) @ (torch.randn(WIDTH, WIDTH) * 0.1 + torch.eye(WIDTH))

    def measure_error(kind, where):
        factor = gptq.factorize((inputs.T @ inputs).to(where)[None], TOKENS)
        rounded = gptq.round_rows(kind, weights.to(where)[None], [factor])
        assert kind not in block_formats.FORMATS.values() or block_formats.pack(kind, rounded).size
        values = rounded.decode().cpu()
        return float(((values - weights) @ inputs.T).square().mean())

    kinds = block_formats.FORMATS | {"NVFP4": small_floats.Nvfp4Grid(), "FP8": small_floats.Fp8Grid()}
    return {name: measure_error(kind, device) / measure_error(kind, "cpu") for name, kind in kinds.items()}


def compare_small_floats(device):
    """Return the share of values that round differently. A GPU's division may break a tie the other way."""
    values, shares = torch.randn(512, WIDTH), []
    for rounding, scale in ((small_floats.round_to_nvfp4, 0.002), (small_floats.round_to_fp8, 0.01)):
        ours, theirs = rounding(values.clone().to(device), scale).cpu(), rounding(values.clone(), scale)
        shares.append(float((~torch.isclose(ours, theirs)).float().mean()))
    return max(shares)


def compare_logits(model_type, device):
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **HEADS, **MODELS[model_type])
    model, tokens = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.randint(256, (1, 64))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        layered = open_layered(Path(folder), {"allow_code": False, "weight_bytes": 1 << 20, "memory": 1 << 32})
        assert layered.device.type == device, f"The layers ran on the {layered.device.type}."
        (logits,) = layered.map(lambda chunk: layered.compute_logits(chunk, 0, 256), tokens.tolist())
    return float((torch.from_numpy(logits) - model(tokens).logits[0, :-1]).abs().max())


if __name__ == "__main__":
    result, device = sys.argv[1:]
    assert device == "cpu" or torch.cuda.is_available(), f"torch {torch.__version__} finds no GPU."
    torch.manual_seed(0)
    with torch.no_grad():
        figures = {
            "torch": torch.__version__,
            "rounding": compare_rounding(device),
            "small floats": compare_small_floats(device),
            "logits": {name: compare_logits(name, device) for name in MODELS},
        }
    Path(result).write_text(json.dumps(figures))
