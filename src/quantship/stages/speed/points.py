"""Chooses the stream counts and prompt lengths to benchmark, and measures each combination in repeated rounds."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from quantship.api.speed import Gap, GpuUse, Latency, OtherLoad, Speed, SweepPoint
from quantship.core.errors import InputError
from quantship.core.machine import CPU, Target, known_targets
from quantship.core.models import Frozen
from quantship.core.progress import Activity
from quantship.recipe.gate import BenchmarkSettings
from quantship.serving.client import Client
from quantship.serving.server import Needs, Server
from quantship.stages.speed.bandwidth import BandwidthLimit
from quantship.stages.speed.requests import ClientCheck, InvalidTimingError, RequestSender, Timing

SPARE_TOKENS = 8
# A small model on a GPU ends a round in a tenth of a second, and a few such rounds can agree by chance.
_LEAST_SECONDS, _MOST_SHORT_ROUNDS = 1, 30


def margin_of_error(values: Sequence[float]) -> float:
    """Return the half-width of the 95% confidence interval of the mean, by Student's t."""
    from scipy import stats  # slow to import

    return float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))


def _summarize_latency(seconds: Iterable[float]) -> Latency:
    p50, p99 = np.percentile(list(seconds), [50, 99]) * 1000
    return Latency(p50_ms=p50, p99_ms=p99)


@dataclass(frozen=True, order=True)
class RequestShape:
    streams: int
    prompt_tokens: int
    output_tokens: int

    @property
    def needs(self) -> Needs:
        return Needs(self.prompt_tokens + self.output_tokens + SPARE_TOKENS, slots=self.streams)

    def __str__(self) -> str:
        return f"{self.streams} stream{'' if self.streams == 1 else 's'} of {self.prompt_tokens} tokens"


class MeasuredPoint(Frozen):
    """One stored point, with the rates of its rounds."""

    point: SweepPoint
    prefill: tuple[float, ...]
    decode: tuple[float, ...]

    def with_facts(self, **facts: GpuUse | OtherLoad | float | None) -> "MeasuredPoint":
        return self.model_copy(update={"point": self.point.model_copy(update=facts)})

    def on_gpus(self, gpus: GpuUse) -> "MeasuredPoint":
        per_gpu = self.point.output_tokens_per_s / gpus.count
        return self.with_facts(gpus=gpus, output_tokens_per_s_per_gpu=per_gpu)

    def as_headline(self, target: str) -> Speed:
        point = self.point
        return Speed(
            target=target,
            **point.model_dump(include=set(Speed.model_fields)),
            decode_tokens_per_s_per_gpu=point.decode_tokens_per_s / point.gpus.count if point.gpus else None,
            prefill_spread=statistics.stdev(self.prefill),
            decode_spread=statistics.stdev(self.decode),
            prefill_error=margin_of_error(self.prefill),
            decode_error=margin_of_error(self.decode),
        )


def measure_point(
    client: Client,
    shape: RequestShape,
    least_repeats: int,
    settings: BenchmarkSettings,
    activity: Activity,
    *,
    warms_up_briefly: bool = False,
    may_be_buffered: bool = True,
    shares_cores: bool = False,
    limit: BandwidthLimit | None = None,
) -> MeasuredPoint:
    """Repeat rounds until the confidence intervals are within `settings.precision`, or a limit is reached."""
    sender = RequestSender(client, shape.prompt_tokens, shape.output_tokens)
    activity.total = least_repeats + 1
    sender.warm_up(shape.streams, is_brief=warms_up_briefly)
    activity.advance()
    rounds, seconds, check = [], [], ClientCheck(shares_cores=shares_cores)
    while True:
        timed = sender.time_round(shape.streams)
        timings = timed.timings
        if may_be_buffered and all(timing.is_burst for timing in timings):
            raise InvalidTimingError("the answer arrived all at once, so the server or a proxy buffers the stream.")
        if not check.keeps(timed):
            continue
        activity.advance()
        rounds.append(timings)
        seconds.append(timed.cost.seconds)
        is_short = sum(seconds) < min(_LEAST_SECONDS, settings.max_seconds) and len(rounds) < _MOST_SHORT_ROUNDS
        if len(rounds) < least_repeats or (is_short and not settings.max_repeats):
            continue
        prefill, decode, output = zip(*map(_compute_rates, rounds), strict=True)
        # The order of concurrent streams is random, so only their total throughput can be stable.
        figures = [prefill, decode] if shape.streams == 1 else [output]
        is_tight = all(margin_of_error(rates) <= settings.precision * statistics.fmean(rates) for rates in figures)
        is_out_of_time = sum(seconds) + statistics.fmean(seconds) > settings.max_seconds
        if is_tight or is_out_of_time or len(rounds) >= settings.most_repeats:
            break
    every = [timing for timings in rounds for timing in timings]
    at_once = max(map(_count_streams_at_once, rounds))
    point = SweepPoint(
        streams=shape.streams,
        prompt_tokens=round(statistics.fmean(timing.prompt_tokens for timing in every)),
        output_tokens=round(statistics.fmean(timing.output_tokens for timing in every)),
        repeats=len(rounds),
        prefill_tokens_per_s=statistics.median(prefill),
        decode_tokens_per_s=statistics.median(decode),
        output_tokens_per_s=statistics.median(output),
        output_error=margin_of_error(output),
        is_tight=is_tight,
        time_to_first_token=_summarize_latency(timing.first_token_s for timing in every),
        time_between_tokens=_summarize_latency(gap for timing in every for gap in timing.gaps_s),
        bandwidth_share=statistics.median(map(limit.share_of, rounds)) if limit else None,
        streams_at_once=at_once if at_once < shape.streams else None,
    )
    return MeasuredPoint(point=point, prefill=prefill, decode=decode)


def _count_streams_at_once(timings: list[Timing]) -> int:
    """Count the most streams that were between their first and their last token at one time."""
    changes = [*((timing.arrivals[0], 1) for timing in timings), *((timing.arrivals[-1], -1) for timing in timings)]
    return max(accumulate(change for _, change in sorted(changes)))


def _compute_rates(timings: list[Timing]) -> tuple[float, float, float]:
    """Return one round's prefill, decode and total output rates."""
    began = min(timing.sent for timing in timings)
    return (
        sum(timing.prefilled_tokens for timing in timings) / (max(timing.arrivals[0] for timing in timings) - began),
        statistics.median(timing.decode_tokens_per_s for timing in timings),
        sum(timing.output_tokens for timing in timings) / (max(timing.arrivals[-1] for timing in timings) - began),
    )


@dataclass(frozen=True)
class Sweep:
    headline: RequestShape
    lengths: tuple[RequestShape, ...]
    streams: tuple[RequestShape, ...]
    left_out: tuple[Gap, ...]


def plan_sweep(server: Server, settings: BenchmarkSettings) -> Sweep:
    context_tokens = server.traits().context_tokens
    headline = plan_headline(settings, context_tokens)
    # Nothing is known of an endpoint's machine, and it may have other users.
    target = known_targets().get(CPU if server.target == "unknown" else server.target, Target())
    lengths = target.prompt_lengths if settings.prompt_lengths is None else settings.prompt_lengths
    streams = target.streams if settings.streams is None else settings.streams
    left_out = []

    def is_possible(shape: RequestShape, is_asked_for: bool) -> bool:
        if context_tokens and shape.needs.context_tokens > context_tokens:
            reason = f"The request exceeds the context of {context_tokens:,} tokens."
        elif not is_asked_for and server.has_room_for(headline.needs) and not server.has_room_for(shape.needs):
            reason = "The server has no room for this many streams and tokens at once."
        else:
            return True
        left_out.append(Gap(point=str(shape), reason=reason, is_void=False))
        return False

    by_length = (replace(headline, prompt_tokens=length) for length in sorted(set(lengths)))
    by_streams = (replace(headline, streams=count) for count in sorted(set(streams)))
    return Sweep(
        headline,
        tuple(shape for shape in by_length if is_possible(shape, settings.prompt_lengths is not None)),
        tuple(shape for shape in by_streams if is_possible(shape, settings.streams is not None)),
        tuple(left_out),
    )


def plan_headline(settings: BenchmarkSettings, context_tokens: int | None) -> RequestShape:
    """Return the single-stream request, scaled down if the context is too short for it."""
    wanted = settings.prompt_tokens + settings.output_tokens
    share = min(1, (context_tokens - SPARE_TOKENS) / wanted) if context_tokens else 1
    return RequestShape(1, int(settings.prompt_tokens * share), int(settings.output_tokens * share))


def require_context(settings: BenchmarkSettings, context_tokens: int | None, *, is_headline_fixed: bool) -> None:
    """Reject lengths that the user set and that exceed the context. The default lengths are scaled down instead."""
    is_usual = plan_headline(settings, None) == plan_headline(BenchmarkSettings(), None)
    lengths = list(settings.prompt_lengths or ())
    if is_headline_fixed and not is_usual:
        lengths.append(settings.prompt_tokens)
    if lengths and context_tokens and max(lengths) + settings.output_tokens + SPARE_TOKENS > context_tokens:
        raise InputError(
            f"{max(lengths):,} tokens in and {settings.output_tokens:,} out exceed the context of {context_tokens:,}.",
            f"Lower the benchmark's prompt and output tokens to at most {context_tokens - SPARE_TOKENS:,} in total.",
        )
