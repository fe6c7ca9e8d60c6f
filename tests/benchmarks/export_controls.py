"""Usage: python -m tests.benchmarks.export_controls SOURCE CASE[+DAMAGE]...

Makes each export, damages a copy if asked to, and prints its emulated KL divergence, its control's and the verdict.
"""

import resource
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from quantship.api.findings import errors_in
from quantship.api.formats import Context
from quantship.core.files import home_folder
from quantship.core.store import Store
from quantship.corpus.text import gather_documents
from quantship.formats.gguf.format import GGUF
from quantship.formats.gguf.logits import compute_reference
from quantship.formats.modelopt.format import CHECKPOINT
from quantship.pipeline.build import load_checkpoint
from quantship.recipe.model import Recipe
from quantship.registry import FORMATS
from quantship.source.source import resolve_source
from quantship.stages.emulation import EmulatedScore, EmulationStage
from tests.support.exports import EditableExport

CASES = {
    "default": ("NVFP4", {}),
    "all": ("NVFP4", {"modelopt": {"layers": "all", "kv_cache": "fp8"}, "calibration": {"tokens": 2048}}),
    "w4a16": ("NVFP4", {"modelopt": {"scheme": "W4A16"}}),
    "fp8": ("FP8", {"calibration": {"tokens": 2048}}),
}
DAMAGE = {
    "small": lambda copy: copy.multiply("input_scale", 0.1),
    "one-small": lambda copy: copy.multiply(r"layers\.20\.mlp\.down_proj\.input_scale", 0.1),
    "large": lambda copy: copy.multiply("input_scale", 100),
    "huge": lambda copy: copy.multiply("input_scale", 1000),
    "codes": lambda copy: copy.nudge_codes("", 0.12),
}


def children_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(source, case, damage, scratch):
    variant, settings = CASES[case]
    modelopt = {"method": "max", **settings.get("modelopt", {})}  # rounded as its control is
    recipe = Recipe.model_validate({"variants": [variant], **settings, "modelopt": modelopt})
    context = Context(Store(home_folder()), recipe)
    context = replace(context, checkpoint=load_checkpoint(context, resolve_source(source, recipe.source)))
    context = replace(context, corpus=GGUF.render_corpus(context, gather_documents(context.store, recipe, FORMATS)))
    llama = GGUF.toolchain(context)
    reference = compute_reference(context.store, llama, GGUF.convert(context), context.corpus.evaluation)
    export = CHECKPOINT.build(variant, context).artifact
    if damage:
        copy = EditableExport(export, scratch / "copy")
        DAMAGE[damage](copy)
        copy.save_tensors()
        export = copy.export()
    audit = CHECKPOINT.inspect(export, context).findings if damage else ()
    start = children_seconds()
    emulation = CHECKPOINT.make_emulator(export, context)(llama, reference.file)
    seconds = children_seconds() - start
    score = EmulatedScore(variant, emulation)
    errors = errors_in([*audit, *EmulationStage().judge(score, None, recipe.gate).notes])
    return [
        f"{emulation.fidelity.kld:.4f}",
        f"{emulation.control.kld:.4f} ({emulation.control.positions:,})",
        f"{emulation.fidelity.kld / emulation.control.kld:.2f}",
        f"{max(emulation.input_peaks.values(), default=0):.2f}",
        ", ".join(dict.fromkeys(error.check for error in errors)) or "none",
        f"{seconds:.0f}" if seconds else "stored",
    ]


if __name__ == "__main__":
    print("| Export | KLD | Expected (positions) | Ratio | Highest input peak | Failed checks | CPU seconds |")
    for name in sys.argv[2:]:
        case, _, damage = name.partition("+")
        with tempfile.TemporaryDirectory() as scratch:
            print(f"| {name} | {' | '.join(measure(sys.argv[1], case, damage, Path(scratch)))} |", flush=True)
