"""Compares a measured decode speed with the limit that the GPUs' memory bandwidth sets."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from quantship.core.machine import known_targets, target_of, this_machine
from quantship.serving.decode_reads import DecodeReads
from quantship.stages.speed.requests import Timing

# These forms share a target with the SXM form, but not the bandwidth that targets.yaml gives.
_OTHER_FORM = re.compile(r"PCIe|NVL\b|40GB", re.IGNORECASE)


def find_bandwidth(gpus: Sequence[int]) -> float | None:
    """Return the bytes per second of one of these GPUs, or None if they differ or their data sheet is not known."""
    machine = this_machine()
    used = tuple(machine.gpus[index] for index in gpus)
    target = known_targets().get(target_of(machine.model_copy(update={"gpus": used})))
    if not (target and target.bandwidth_gb_s) or any(_OTHER_FORM.search(gpu.name) for gpu in used):
        return None
    return 1e9 * target.bandwidth_gb_s


@dataclass(frozen=True)
class BandwidthLimit:
    reads: DecodeReads
    gpu_bytes_per_s: float

    def share_of(self, timings: Sequence[Timing]) -> float:
        """Return the share of the limit that one round reached.

        The stream that began last gives the rate of decode steps, since no other prompt's prefill held it up.
        """
        last = max((timing for timing in timings if timing.decode_s), key=lambda timing: timing.arrivals[0])
        start, end = last.arrivals[0], last.arrivals[-1]
        overlaps = (min(end, timing.arrivals[-1]) - max(start, timing.arrivals[0]) for timing in timings)
        streams = sum(max(0, overlap) for overlap in overlaps) / last.decode_s
        step_bytes = self.reads.bytes_per_step(streams, last.prompt_tokens + last.output_tokens // 2)
        return last.decode_tokens_per_s * step_bytes / (self.reads.tensor_parallel * self.gpu_bytes_per_s)
