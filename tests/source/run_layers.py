"""Usage: run_layers.py, in a toolchain with torch. Prints, as JSON, how the layers of a tiny Qwen3.5 are run."""

import json
from types import SimpleNamespace
from unittest.mock import patch

import torch
import transformers

from quantship.source.scripts import source_model
from quantship.source.scripts.layer_loop import LayerLoop

TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}


def compare_two_runs():
    """Return, for each layer, whether a call gives the same output when it is run again."""
    config = transformers.Qwen3_5Config(text_config=TEXT, vision_config=VISION)
    model, results = transformers.Qwen3_5ForConditionalGeneration(config).eval(), []
    for _, (call,) in LayerLoop(model, list(model.model.language_model.layers), [[list(range(16))]]):
        call.run()
        first, call.output = call.output, None
        call.run()
        results.append(torch.equal(first, call.output))
    return results


def has_room(is_integrated):
    """CUDA reports 1 GB free, and the main memory has 100 GB that are free or in the page cache."""
    with patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        mem_get_info=lambda _: (1e9, 128e9),
        get_device_properties=lambda _: SimpleNamespace(is_integrated=is_integrated),
    ):
        return source_model.has_gpu_room(12e9, 100e9)


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        print(json.dumps({"same": compare_two_runs(), "integrated": has_room(True), "discrete": has_room(False)}))
