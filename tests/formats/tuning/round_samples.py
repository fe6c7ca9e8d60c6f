"""Usage: round_samples.py FILE, in the llama.cpp toolchain. Rounds one matrix to every format."""

import sys

import numpy as np
import torch

from quantship.formats.tuning.scripts import block_formats, gptq

WIDTH, TOKENS = 512, 8192
torch.manual_seed(0)
weights = torch.randn(40, WIDTH) * 0.05
weights[0], weights[1, :256], weights[2], weights[3], weights[4, 7] = 0, 0, 0.25, weights[3] * 1e-7, 900
mixing = torch.randn(WIDTH, WIDTH) * 0.9 ** torch.arange(WIDTH)[:, None].div(4) + 0.3 * torch.eye(WIDTH)
seen, unseen = torch.randn(2, TOKENS, WIDTH) @ mixing
hessian = seen.T @ seen
hessians = {"whole": [hessian], "blocks": [hessian[:288, :288], hessian[288:, 288:]], "none": [hessian.diag().diag()]}
results = {"weights": weights.numpy(), "inputs": unseen.numpy()}
for name, blocks in hessians.items():
    factors = [gptq.factorize(block[None], TOKENS) for block in blocks]
    for kind in block_formats.FORMATS.values():
        rounded = gptq.round_rows(kind, weights[None], factors)
        results[f"{kind.name} {name}"] = rounded.decode().numpy()
        results[f"{kind.name} {name} packed"] = block_formats.pack(kind, rounded)
np.savez(sys.argv[1], **results)
