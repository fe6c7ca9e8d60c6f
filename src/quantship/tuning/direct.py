"""Measures sensitivity in llama.cpp alone, for a model that gives no gradients.

A group of tensors is raised while all others stay at 4 bits, so that each is scored among quantized neighbours.
"""

import json
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from quantship.gate.fidelity import measure_fidelity
from quantship.process import Job
from quantship.store.step import Step
from quantship.tuning.catalog import YARDSTICK
from quantship.tuning.tuner import Tuner
from quantship.tuning.write import write_layout
from quantship.variant.gguf.artifact import layer_and_role
from quantship.variant.gguf.header import Tensor

_RESULT = "damage.json"
_CHUNKS = 4
_RAISED = "Q8_0"
_OUTER_LAYERS = 8  # the first and the last eighth
_LEAST_GAIN = 0.2  # of a group's share by size; below that is noise


def measure_by_role(tuner: Tuner, tensors: list[Tensor]) -> dict[str, float]:
    """Each tensor's damage at the yardstick's type: its role's, shared out by size and by the layer's place."""
    weights = {tensor.name: tensor.weights for tensor in tensors}
    depths = {name: depth for name in weights if (depth := layer_and_role(name)[0]) is not None}
    count = max(depths.values(), default=0) + 1
    roles, places = defaultdict(list), defaultdict(list)
    for name in weights:
        roles[layer_and_role(name)[1]].append(name)
    for name, depth in depths.items():
        places[(depth >= count / _OUTER_LAYERS) + (count - 1 - depth < count / _OUTER_LAYERS)].append(name)
    calibration, is_whole = tuner.calibration, tuner.corpus.evaluation.is_scored_whole
    text = replace(calibration, chunks=min(calibration.chunks, _CHUNKS), is_scored_whole=is_whole)

    def run(job: Job) -> None:
        def kld(raised: Collection[str]) -> float:
            layout = {**tuner.menu.largest, **{name: _RAISED if name in raised else YARDSTICK for name in weights}}
            file = write_layout(tuner, job, layout, "sensitivity", "sample")
            fidelity = measure_fidelity(tuner.store, tuner.llama, file, tuner.reference(text))
            file.path.unlink()
            return fidelity.kld

        def per_weight(names: list[str]) -> float:
            return max((whole - kld(names)) / sum(map(weights.__getitem__, names)), _LEAST_GAIN * usual)

        whole = kld(())
        usual = max(whole, 1e-9) / max(1, sum(weights.values()))
        leanings = dict.fromkeys(weights, usual)
        for names in places.values():
            leanings |= dict.fromkeys(names, per_weight(names))
        damage: dict[str, float] = {}
        for names in roles.values():
            total = per_weight(names) * sum(map(weights.__getitem__, names))
            parts = {name: weights[name] * leanings[name] for name in names}
            damage |= {name: total * part / sum(parts.values()) for name, part in parts.items()}
        (job.folder / _RESULT).write_text(json.dumps(damage))

    inputs = {name: tuner.inputs[name] for name in ("baseline", "importance matrix", "engine", "method")}
    step = Step("sensitivity", tuner.bf16.model, "by role", {**inputs, "calibration text": text.inputs})
    return dict(json.loads(tuner.store.run(step, run).files[_RESULT].path.read_bytes()))
