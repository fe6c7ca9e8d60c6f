"""Builds the tables and sentences about one benchmark that `bench` and the report show."""

from collections.abc import Iterator

from quantship.api.speed import Latency, Speed, SweepPoint
from quantship.core.units import format_bytes
from quantship.release.card.table import ABSENT, BUSY, BUSY_NOTE, Rows, busy_mark

_RATE_HEADINGS = ["Streams", "Tokens in", "Prefill tok/s", "Decode tok/s", "All output tok/s"]
_LATENCY_HEADINGS = ["First token ms p50 / p99", "Next token ms p50 / p99"]
_GPU_HEADINGS = ["Streams", "Tokens in", "GPUs", "Output tok/s per GPU", "Decode, of the bandwidth limit"]


def make_tables(speed: Speed) -> list[Rows]:
    return [rows for rows in (_make_sweep_table(speed), _make_gpu_table(speed), _make_speculation_table(speed)) if rows]


def list_notes(speed: Speed) -> Iterator[str]:
    """Explain the marks in the tables."""
    if any(point.streams_at_once for point in speed.sweep):
        yield "In brackets: the most streams that decoded at once. The others waited for a slot, or for their prefill."
    if speed.any_other_load:
        yield f"{BUSY} {BUSY_NOTE}"


def describe_gpus(speed: Speed) -> str:
    if not (gpus := speed.gpus):
        return ""
    share = "" if gpus.offloaded_share is None else f", with {gpus.offloaded_share:.0%} of the layers' weights"
    memory = format_bytes(gpus.peak_memory_bytes) if gpus.peak_memory_bytes else "not reported by this GPU"
    text = f"{gpus.count} GPU{'' if gpus.count == 1 else 's'}{share}. Peak memory: {memory}."
    if speed.decode_tokens_per_s_per_gpu:
        text += f" Decode: {speed.decode_tokens_per_s_per_gpu:,.1f}{busy_mark(speed)} tokens/s per GPU"
        if speed.bandwidth_share:
            text += f", {speed.bandwidth_share:.0%} of the memory-bandwidth limit"
        text += "."
    return text


def _list_points(speed: Speed) -> list[SweepPoint]:
    return list(dict.fromkeys((*speed.by_prompt_length, *speed.sweep)))


def _make_sweep_table(speed: Speed) -> Rows:
    if points := _list_points(speed):
        return [[*_RATE_HEADINGS, *_LATENCY_HEADINGS], *map(_make_sweep_row, points)]
    latencies = [
        _format_latency(each) + busy_mark(speed) for each in (speed.time_to_first_token, speed.time_between_tokens)
    ]
    return [_LATENCY_HEADINGS, latencies] if speed.time_to_first_token else []


def _make_gpu_table(speed: Speed) -> Rows:
    rows = [
        [
            *_label_point(point),
            str(point.gpus.count),
            f"{point.output_tokens_per_s_per_gpu:,.1f}{busy_mark(point)}",
            f"{point.bandwidth_share:.0%}{busy_mark(point)}" if point.bandwidth_share else ABSENT,
        ]
        for point in _list_points(speed)
        if point.gpus and point.output_tokens_per_s_per_gpu
    ]
    return [_GPU_HEADINGS, *rows] if rows else []


def _make_speculation_table(speed: Speed) -> Rows:
    rows = [
        [
            each.mode,
            each.workload,
            ABSENT if each.acceptance_rate is None else f"{each.acceptance_rate:.0%}",
            f"{each.decode_tokens_per_s:,.1f}{busy_mark(each)}",
            f"{each.plain_decode_tokens_per_s:,.1f}{busy_mark(each)}",
            f"{each.speed_up:.2f} ± {each.speed_up_error:.2f}{busy_mark(each)}",
        ]
        for each in speed.speculation
    ]
    return (
        [["Speculation", "Prompts", "Accepted", "Decode tok/s", "Without speculation", "Speed-up"], *rows]
        if rows
        else []
    )


def _make_sweep_row(point: SweepPoint) -> list[str]:
    error = "" if point.output_error is None else f" ± {point.output_error:,.1f}"
    figures = [
        f"{point.prefill_tokens_per_s:,.0f}" if point.prefill_tokens_per_s else ABSENT,
        f"{point.decode_tokens_per_s:,.1f}",
        f"{point.output_tokens_per_s:,.1f}{error}",
        _format_latency(point.time_to_first_token),
        _format_latency(point.time_between_tokens),
    ]
    return [*_label_point(point), *(figure + busy_mark(point) for figure in figures)]


def _label_point(point: SweepPoint) -> list[str]:
    at_once = f" ({point.streams_at_once})" if point.streams_at_once else ""
    return [f"{point.streams}{at_once}", f"{point.prompt_tokens:,}" if point.prompt_tokens else ABSENT]


def _format_latency(latency: Latency | None) -> str:
    return f"{latency.p50_ms:,.1f} / {latency.p99_ms:,.1f}" if latency else ABSENT
