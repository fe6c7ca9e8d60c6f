"""The benchmark's results.

A rate is the median of its rounds. Its spread is their standard deviation, and its error is the half-width of the 95%
interval of their mean.
"""

from typing import Annotated

from pydantic import Field

from quantship.core.models import Frozen

VOID = "The measurement is void:"
"""Begins the reason for a figure that is missing because the client was the limit."""


class OtherLoad(Frozen):
    """Other programs' use of the machine during a measurement, where it was enough to slow the server."""

    cpu_cores: float | None = None
    gpu_share: float | None = None
    """Utilization of the busiest GPU, from 0 to 1."""

    def __str__(self) -> str:
        used = []
        if self.cpu_cores is not None:
            used.append(f"{self.cpu_cores:.1f} CPU cores")
        if self.gpu_share is not None:
            used.append(f"{self.gpu_share:.0%} of a GPU")
        return f"other programs used {' and '.join(used)}"


LoadMark = Annotated[OtherLoad | None, Field(exclude_if=lambda load: load is None)]
"""Set on a figure that was measured on a busy machine, and is therefore unreliable."""

GpuFigure = Annotated[float | None, Field(exclude_if=lambda figure: figure is None)]
"""Left out where the GPUs, or what they read, are not known."""


class Latency(Frozen):
    p50_ms: float
    p99_ms: float


class GpuUse(Frozen):
    count: int
    offloaded_share: float | None
    """The share of the layers' weights on the GPUs. None if the profile's own flags place them."""
    peak_memory_bytes: int | None
    """Summed over the GPUs. None if NVML does not report it, as with unified memory."""


class SweepPoint(Frozen):
    streams: int
    output_tokens_per_s: float
    """Total throughput of all streams, including the time for their prompts."""
    decode_tokens_per_s: float
    """The median stream's rate."""
    prefill_tokens_per_s: float | None = None
    """Total prefill throughput of all streams."""
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    repeats: int | None = None
    output_error: float | None = None
    is_tight: bool | None = None
    time_to_first_token: Latency | None = None
    time_between_tokens: Latency | None = None
    gpus: GpuUse | None = None
    output_tokens_per_s_per_gpu: GpuFigure = None
    """Total throughput, over the number of GPUs that the server computed on."""
    bandwidth_share: GpuFigure = None
    """The decode speed as a share of the limit that the GPUs' memory bandwidth sets."""
    streams_at_once: Annotated[int | None, Field(exclude_if=lambda count: count is None)] = None
    """The most streams that decoded at the same time. Set only if the others had to wait."""
    other_load: LoadMark = None


class SpeedUp(Frozen):
    """One speculative mode on one kind of prompt."""

    mode: str
    workload: str
    acceptance_rate: float | None
    """None if the server does not report it, or drafted nothing."""
    speed_up: float
    speed_up_error: float
    decode_tokens_per_s: float
    plain_decode_tokens_per_s: float
    other_load: LoadMark = None


class Gap(Frozen):
    """A benchmark configuration that has no result, and the reason."""

    point: str
    reason: str
    is_void: bool = True
    """True if the point was tried and failed, and False if it was skipped."""


class Speed(Frozen):
    """The single-stream speed, and the results of the sweeps and of speculative decoding."""

    target: str
    prompt_tokens: int
    output_tokens: int
    repeats: int
    prefill_tokens_per_s: float
    prefill_spread: float
    decode_tokens_per_s: float
    decode_spread: float
    prefill_error: float | None = None
    decode_error: float | None = None
    is_tight: bool | None = None
    """Whether the confidence intervals are as narrow as the recipe's benchmark.precision requires."""
    time_to_first_token: Latency | None = None
    time_between_tokens: Latency | None = None
    gpus: GpuUse | None = None
    decode_tokens_per_s_per_gpu: GpuFigure = None
    bandwidth_share: GpuFigure = None
    other_load: LoadMark = None
    """Background load during the single-stream measurement. Each point of a sweep records its own."""
    sweep: tuple[SweepPoint, ...] = ()
    """One point for each number of concurrent streams."""
    by_prompt_length: tuple[SweepPoint, ...] = ()
    speculation: tuple[SpeedUp, ...] = ()
    not_measured: tuple[Gap, ...] = ()

    @property
    def gpu_count(self) -> int:
        return self.gpus.count if self.gpus else 0

    @property
    def any_other_load(self) -> OtherLoad | None:
        """The background load during the first measurement that had any."""
        figures: list[Speed | SweepPoint | SpeedUp] = [self, *self.by_prompt_length, *self.sweep, *self.speculation]
        return next((figure.other_load for figure in figures if figure.other_load), None)
