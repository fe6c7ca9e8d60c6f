"""Usage: upcycle.py DENSE FOLDER EXPERTS, in the ModelOpt toolchain. Makes a Mixtral of a Llama, for measuring on.

Every expert is the layer's MLP, and each token takes two, so the model predicts as the dense one does. Each expert has
its channels in another order, and their sizes changed: as in a trained model, the layer's Hessian then says nothing
about an expert's second projection. The routers are random.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

dense, folder, experts = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
shutil.copytree(dense, folder, ignore=shutil.ignore_patterns("*.safetensors", ".*"))
config, tensors = json.loads((dense / "config.json").read_bytes()), load_file(dense / "model.safetensors")
width, inner = config["hidden_size"], config["intermediate_size"]
torch.manual_seed(0)
for layer in (f"model.layers.{number}" for number in range(config["num_hidden_layers"])):
    gate, up, down = (tensors.pop(f"{layer}.mlp.{part}_proj.weight") for part in ("gate", "up", "down"))
    tensors[f"{layer}.block_sparse_moe.gate.weight"] = (torch.randn(experts, width) / width**0.5).bfloat16()
    for expert in range(experts):
        order, sizes = torch.randperm(inner), 0.8 + 0.45 * torch.rand(inner)
        parts = {"w1": gate[order], "w3": up[order] * sizes[:, None], "w2": down[:, order] / sizes}
        for name, values in parts.items():
            tensors[f"{layer}.block_sparse_moe.experts.{expert}.{name}.weight"] = values.bfloat16().contiguous()
config |= {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
config |= {"num_local_experts": experts, "num_experts_per_tok": 2}
(folder / "config.json").write_text(json.dumps(config, indent=2))
save_file(tensors, folder / "model.safetensors", {"format": "pt"})
