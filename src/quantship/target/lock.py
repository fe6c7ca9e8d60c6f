"""Runs that share a toolchains folder take turns on a device."""

import os
import platform
from contextlib import AbstractContextManager

from quantship.files import locked, sha256_json
from quantship.locations import toolchains_folder


def exclusive(uses_gpu: bool) -> AbstractContextManager[None]:
    """Held while a model runs: two at once slow each other many times over, and spoil every timing."""
    devices = os.environ.get("CUDA_VISIBLE_DEVICES") if uses_gpu else None
    name = f"device-{sha256_json([platform.node(), 'cuda' if uses_gpu else 'cpu', devices])[:12]}"
    return locked(toolchains_folder() / name, f"leave the {'GPU' if uses_gpu else 'CPU'}")
