"""Usage: resave.py SAFETENSORS FOLDER, in a toolchain. Saves the same weights as PyTorch does, in two shards."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

weights, folder = load_file(sys.argv[1]), Path(sys.argv[2])
names, index = sorted(weights), {}
for number, part in enumerate((names[::2], names[1::2]), 1):
    # In the other order in memory, and not at the start of its storage.
    state = {
        name: torch.stack([weights[name].t() if weights[name].ndim == 2 else weights[name]] * 2)[1] for name in part
    }
    state = {name: tensor.t() if tensor.ndim == 2 else tensor for name, tensor in state.items()}
    file = f"pytorch_model-0000{number}-of-00002.bin"
    torch.save(state, folder / file, _use_new_zipfile_serialization=number == 1)
    index |= dict.fromkeys(part, file)
(folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": index}))
