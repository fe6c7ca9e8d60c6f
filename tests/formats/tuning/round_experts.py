"""Usage: round_experts.py FILE, in a toolchain with torch. Rounds experts to NVFP4 and FP8, in a batch and alone."""

import sys

import numpy as np
import torch

from quantship.formats.tuning.scripts import gptq, hessians, small_floats

TOKENS, ROWS, WIDTH = (0, 40, 2000, 2000), 32, 176
torch.manual_seed(0)
weights = torch.randn(len(TOKENS), ROWS, WIDTH) * 0.05


def make_mixing():
    return torch.randn(WIDTH, WIDTH) * 0.9 ** torch.arange(WIDTH)[:, None]


# The experts' inputs are alike, and each has directions of its own.
mixings = make_mixing() + 0.1 * torch.eye(WIDTH) + 0.5 * torch.stack([make_mixing() for _ in TOKENS])
own = hessians.ExpertHessians(tuple(weights.shape), 128, "cpu", torch.float32)
layer = hessians.Hessian(WIDTH, 128, "cpu", torch.float32)
for expert, count in enumerate(TOKENS):
    own.add(inputs := torch.randn(count, WIDTH) @ mixings[expert], expert)
    layer.add(inputs)
results = {"weights": weights, "mixings": mixings}
for name, grid in (("NVFP4", small_floats.Nvfp4Grid()), ("FP8", small_floats.Fp8Grid())):
    ways = {
        "alone": lambda expert: own.factorize(range(expert, expert + 1)),
        "layer": lambda _: layer.factorize(),
        "plain": lambda _: hessians.Hessian(WIDTH, 128, "cpu", torch.float32).factorize(),
    }
    for way, factorize in ways.items():
        each = [gptq.round_rows(grid, weights[at, None], factorize(at)).decode() for at in range(len(TOKENS))]
        results[f"{name} {way}"] = torch.stack(each)
    batch = gptq.round_rows(grid, weights, own.factorize(range(len(TOKENS)))).decode()
    results[f"{name} batch"], results[f"{name} in 16 bits"] = batch.reshape(weights.shape), batch.bfloat16().float()
np.savez(sys.argv[1], **results)
