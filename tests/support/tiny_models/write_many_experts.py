"""Usage: write_many_experts.py TOKENIZER FOLDER, in the ModelOpt toolchain.

Writes a tiny Qwen3-MoE with 256 experts in each layer. The router's rows shrink with the index, so that each further
text reaches a few more experts. The last eight are never chosen, and have far larger weights than the others.
"""

import shutil
import sys
from pathlib import Path

import torch
import transformers as tf

torch.manual_seed(0)
config = tf.Qwen3MoeConfig(
    vocab_size=49152,
    hidden_size=64,
    num_hidden_layers=2,
    num_attention_heads=1,
    num_key_value_heads=1,
    head_dim=64,
    num_experts=256,
    num_experts_per_tok=4,
    moe_intermediate_size=64,
    norm_topk_prob=True,
    initializer_range=0.05,
    bos_token_id=1,
    eos_token_id=2,
)
model = tf.Qwen3MoeForCausalLM(config)
for layer in model.model.layers:
    layer.mlp.gate.weight.data *= torch.linspace(1, 0.4, 256)[:, None]
    layer.mlp.gate.weight.data[-8:] = 0
    layer.mlp.experts.gate_up_proj.data[-8:] *= 4
folder = Path(sys.argv[2], "many-experts")
shutil.copytree(sys.argv[1], folder, ignore=shutil.ignore_patterns(".*"))
model.bfloat16().save_pretrained(folder)
