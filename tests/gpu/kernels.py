"""quantship's own torch code on the GPU, against the CPU. With torch in this Python, it needs no other package."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path


def find_python():
    if find_spec("torch") and find_spec("transformers"):
        return sys.executable
    from quantship.formats.modelopt.toolchain import ensure_modelopt
    from quantship.recipe.model import ModelOptSettings

    return ensure_modelopt(ModelOptSettings()).python


def run(options):
    result = options.folder / "kernels-figures.json"
    command = [find_python(), "-m", "tests.gpu.torch_script", result, "cpu" if options.on_cpu else "cuda"]
    subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True)
    figures = json.loads(Path(result).read_bytes())
    yield f"torch {figures['torch']}."
    worst = max(figures["rounding"].values())
    yield f"Compensated rounding has at most {worst:.3f} of the CPU's error, in {len(figures['rounding'])} types."
    assert worst < 1.05, figures["rounding"]
    yield f"{figures['small floats']:.3%} of NVFP4 and FP8 values round differently."
    assert figures["small floats"] < 0.001
    yield f"Logits by layer are within {max(figures['logits'].values()):.1e} of the whole model's."
    assert max(figures["logits"].values()) < 1e-3, figures["logits"]
