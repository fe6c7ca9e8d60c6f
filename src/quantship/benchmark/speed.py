"""What the benchmark gives. A rate is the median of its rounds; its spread is their standard deviation, and its error
the half-width of the 95% interval of their mean. What a manifest from before a key lacks is None."""

from quantship.frozen import Frozen


class Latency(Frozen):
    p50_ms: float
    p99_ms: float


class GpuUse(Frozen):
    count: int
    offloaded_share: float | None
    """Of the layers' weights. None where the profile's own flags place them."""
    peak_memory_bytes: int | None
    """Of all its GPUs together. None where NVML does not say, as with unified memory."""


class SweepPoint(Frozen):
    streams: int
    output_tokens_per_s: float
    """Of all streams together, their prompts' time included."""
    decode_tokens_per_s: float
    """Of the median stream."""
    prefill_tokens_per_s: float | None = None
    """Of all streams together."""
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    repeats: int | None = None
    output_error: float | None = None
    is_tight: bool | None = None
    time_to_first_token: Latency | None = None
    time_between_tokens: Latency | None = None
    gpus: GpuUse | None = None


class SpeedUp(Frozen):
    """One speculative mode on one kind of prompt."""

    mode: str
    workload: str
    acceptance_rate: float | None
    """None where the server does not say, or drafted nothing."""
    speed_up: float
    speed_up_error: float
    decode_tokens_per_s: float
    plain_decode_tokens_per_s: float


class Gap(Frozen):
    """A figure that is missing."""

    point: str
    reason: str
    is_void: bool = True
    """It was tried, and requests failed."""


class Speed(Frozen):
    """Of one stream."""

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
    """Whether the errors came within benchmark.precision."""
    time_to_first_token: Latency | None = None
    time_between_tokens: Latency | None = None
    gpus: GpuUse | None = None
    sweep: tuple[SweepPoint, ...] = ()
    """Over the number of streams."""
    by_prompt_length: tuple[SweepPoint, ...] = ()
    speculation: tuple[SpeedUp, ...] = ()
    not_measured: tuple[Gap, ...] = ()
