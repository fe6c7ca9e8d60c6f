"""Usage: force_experts.py CHECKPOINT TEXT, in the ModelOpt toolchain.

Runs every token of the text through every expert of a Qwen3-MoE, and prints the peak inputs of its projections as JSON.
"""

import functools
import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
ids = AutoTokenizer.from_pretrained(sys.argv[1]).encode(Path(sys.argv[2]).read_text())[:4096]
peaks = {}


def force(name, experts, args):
    for index, weight in enumerate(experts.gate_up_proj):
        gate, up = (args[0] @ weight.T).chunk(2, dim=-1)
        peaks[f"{name}.{index}.up_proj"] = float(args[0].abs().max())
        peaks[f"{name}.{index}.down_proj"] = float((experts.act_fn(gate) * up).abs().max())


for name, module in model.named_modules():
    if name.endswith(".experts"):
        module.register_forward_pre_hook(functools.partial(force, name))
with torch.no_grad():
    model.model(torch.tensor(ids).view(-1, 512))
print(json.dumps(peaks))
