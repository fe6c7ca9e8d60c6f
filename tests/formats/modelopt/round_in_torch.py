"""Usage: round_in_torch.py FOLDER, in a toolchain with torch. Applies the emulation's number formats to given.npz."""

import sys
from pathlib import Path

import numpy as np
import torch

from quantship.formats.tuning.scripts import small_floats

folder = Path(sys.argv[1])
given = {name: torch.from_numpy(array) for name, array in np.load(folder / "given.npz").items()}
values, scale = given["values"], float(given["scale"])
np.savez(
    folder / "rounded.npz",
    fp8=small_floats.round_to_fp8(values, scale),
    nvfp4=small_floats.round_to_nvfp4(values, scale),
    decoded=small_floats.decode_nvfp4(given["codes"], given["blocks"].view(torch.float8_e4m3fn), scale),
)
