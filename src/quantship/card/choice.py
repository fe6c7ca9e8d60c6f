"""Which file to take for a given memory."""

import math
from dataclasses import dataclass

from quantship.card.table import fidelity_of, is_comparable
from quantship.manifest.model import Manifest, VariantEntry

MEMORIES_GB = (8, 16, 24, 48, 80)
_CONTEXT_TOKENS = 8192
_ENGINE_BYTES = 2**30
_UNKNOWN_CACHE_SHARE = 0.15


@dataclass(frozen=True)
class Choice:
    memory_gb: int
    entry: VariantEntry | None
    needs_bytes: int
    """Where nothing fits, what the smallest needs."""


def context_tokens(manifest: Manifest) -> int:
    return min(_CONTEXT_TOKENS, manifest.context_tokens or _CONTEXT_TOKENS)


def advisable(manifest: Manifest) -> list[VariantEntry]:
    """The closest to the source first. A waived file is never advised."""
    entries = [entry for entry in manifest.released if entry.verdict == "pass"]
    if not all(is_comparable(manifest, entry) for entry in entries):
        return sorted(entries, key=lambda entry: -(entry.size_bytes or 0))
    return sorted(entries, key=lambda entry: fidelity.kld if (fidelity := fidelity_of(entry)) else math.inf)


def choices(manifest: Manifest) -> list[Choice]:
    needs = [(entry, _needs_bytes(manifest, entry)) for entry in advisable(manifest)]
    if not needs:
        return []
    nothing = (None, min(size for _, size in needs))
    # A GPU that is sold with 24 GB has 24 GiB.
    return [Choice(gb, *next((pair for pair in needs if pair[1] <= gb * 2**30), nothing)) for gb in MEMORIES_GB]


def _needs_bytes(manifest: Manifest, entry: VariantEntry) -> int:
    weights = (entry.size_bytes or 0) + sum(f.size_bytes for f in manifest.files if f.path == manifest.projector)
    per_token = manifest.kv_bytes_per_token
    cache = _UNKNOWN_CACHE_SHARE * weights if per_token is None else per_token * context_tokens(manifest)
    return round(weights + cache + _ENGINE_BYTES)
