"""Usage: compare_layered.py OUTPUT CHECKPOINT..., in a toolchain with torch.

Runs each checkpoint whole and layer by layer, and writes what differs as JSON, by the checkpoint's name.
"""

import json
import sys
import threading
from pathlib import Path

import numpy as np
import torch

from quantship.source.scripts import layered_model, source_model
from quantship.source.scripts.layer_reader import CheckpointReader

REQUEST = {"allow_code": True, "weight_bytes": 1, "memory": 0}  # no room to fall back on the whole model
CHUNKS = np.random.default_rng(0).integers(3, 250, (3, 24))


def count_layer_weights(layers):
    return sum(weight.numel() for layer in layers for weight in layer.parameters() if weight.dim() > 1)


def compare(folder):
    layered, held = layered_model.open_layered(folder, REQUEST), []
    layered.edit_weights(lambda _: held.append(count_layer_weights(layered.layers)))
    by_layer = layered.map(lambda tokens: layered.compute_logits(tokens, 0, 250), CHUNKS)
    whole = source_model.load(folder, REQUEST, torch.float32)
    expected = [whole(input_ids=torch.tensor(tokens[None]), use_cache=False).logits[0, :-1, :250] for tokens in CHUNKS]
    sizes = [count_layer_weights([layer]) for layer in source_model.layers_of(whole)]
    result = {
        "difference": float(np.abs(np.array(by_layer) - torch.stack(expected).numpy()).max()),
        "spread": float(torch.stack(expected).std()),
        "extra reads": layered.reads - len(layered.layers),
        "most held": max(held) / max(sizes),
        "failure": describe_failure(layered),
        "loads as the whole": loads_as_the_whole(folder),
    }
    in_memory = layered_model.from_whole(whole, REQUEST)
    logits = in_memory.map(lambda tokens: in_memory.compute_logits(tokens, 0, 250), CHUNKS)
    return result | {"difference in memory": float(np.abs(np.array(logits) - np.array(by_layer)).max())}


def describe_failure(layered):
    """Let the second chunk fail while the first one waits at a layer."""
    before = threading.active_count()
    try:
        layered.map(lambda tokens: layered.compute_logits(tokens, 0, 250), [CHUNKS[0], [10**8], CHUNKS[1]])
    except IndexError:
        for thread in threading.enumerate():
            if thread.daemon and isinstance(thread, layered_model._Job):
                thread.join(5)
        return "raised" if threading.active_count() <= before else "left threads"
    return "swallowed"


def loads_as_the_whole(folder):
    reader = CheckpointReader()
    with reader.leaving_out_layers():
        model = source_model.load(folder, REQUEST)
    whole, is_same = source_model.load(folder, REQUEST), True
    for layer, other in zip(source_model.layers_of(model), source_model.layers_of(whole), strict=True):
        reader.load(layer, "cpu")
        pairs = zip(layer.parameters(), other.parameters(), strict=True)
        is_same &= all(ours.dtype == theirs.dtype and torch.equal(ours, theirs) for ours, theirs in pairs)
        reader.unload(layer)
    return is_same


if __name__ == "__main__":
    results = {}
    for folder in map(Path, sys.argv[2:]):
        try:
            with torch.no_grad():
                results[folder.name] = compare(folder)
        except ValueError as error:
            results[folder.name] = {"refusal": str(error)}
    Path(sys.argv[1]).write_text(json.dumps(results))
