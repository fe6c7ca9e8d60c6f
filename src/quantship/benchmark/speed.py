"""Times one stream, and on request several at once. After one to warm up, each request has a prompt of its own."""

import itertools
import statistics
import time
import uuid
from dataclasses import dataclass
from typing import Any

from quantship.corpus.documents import built_in_documents
from quantship.engine.client import Client, RequestRefusedError
from quantship.engine.server import Needs, Server
from quantship.frozen import Frozen
from quantship.process import Job
from quantship.progress import Activity
from quantship.recipe.model import BenchmarkSettings
from quantship.store.store import Store

_SPARE_TOKENS = 8


class SweepPoint(Frozen):
    streams: int
    output_tokens_per_s: float
    """Of all streams together, their prompts' time included."""
    decode_tokens_per_s: float
    """Of the median stream."""


class Speed(Frozen):
    """Medians, and the standard deviation over the repeats."""

    target: str
    prompt_tokens: int
    output_tokens: int
    repeats: int
    prefill_tokens_per_s: float
    prefill_spread: float
    decode_tokens_per_s: float
    decode_spread: float
    sweep: tuple[SweepPoint, ...] = ()


class VoidTimingError(Exception):
    """The request did not do the work that the figure would claim."""


@dataclass(frozen=True)
class Timing:
    prefill_tokens_per_s: float
    decode_tokens_per_s: float


def benchmark(store: Store, server: Server, settings: BenchmarkSettings) -> Speed:
    settings = fit_to_context(settings, server.traits().context_tokens)

    def run(job: Job) -> None:
        context_tokens = settings.prompt_tokens + settings.output_tokens + _SPARE_TOKENS
        with server.running(job, Needs(context_tokens, slots=max(settings.streams, default=1))) as client:
            try:
                speed = measure_speed(client, settings, server.target, job.activity)
            except (RequestRefusedError, VoidTimingError) as error:
                raise job.failure(f"The benchmark is void: {error}") from error
        (job.folder / "speed.json").write_text(speed.model_dump_json(indent=2))

    inputs = settings.model_dump(exclude=set() if settings.streams else {"streams"})
    output = store.run(server.step("benchmark", {"benchmark settings": inputs, "method": 1}), run)
    return Speed.model_validate_json(output.files["speed.json"].path.read_bytes())


def fit_to_context(settings: BenchmarkSettings, context_tokens: int | None) -> BenchmarkSettings:
    wanted = settings.prompt_tokens + settings.output_tokens
    if not context_tokens or wanted + _SPARE_TOKENS <= context_tokens:
        return settings
    share = (context_tokens - _SPARE_TOKENS) / wanted
    shorter = {
        "prompt_tokens": int(settings.prompt_tokens * share),
        "output_tokens": int(settings.output_tokens * share),
    }
    return settings.model_copy(update=shorter)


def measure_speed(client: Client, settings: BenchmarkSettings, target: str, activity: Activity) -> Speed:
    # Real text: random tokens make some models write invalid UTF-8, which a server holds back or refuses.
    turns = (turn["content"] for document in built_in_documents("evaluation") for turn in document["messages"])
    tokens = client.tokenize("\n\n".join(turn for turn in turns if turn.isascii()))
    activity.total = settings.repeats + 1 + sum(set(settings.streams))
    starts = itertools.count(0, settings.prompt_tokens)

    def request() -> Timing:
        start = next(starts)
        prompt = [tokens[(start + offset) % len(tokens)] for offset in range(settings.prompt_tokens)]
        timing = time_request(client, prompt, settings.output_tokens)
        activity.advance()
        return timing

    def at_once(streams: int) -> SweepPoint:
        began = time.perf_counter()
        each = [timing.decode_tokens_per_s for timing in client.together([request] * streams, streams)]
        total = streams * settings.output_tokens / (time.perf_counter() - began)
        return SweepPoint(streams=streams, output_tokens_per_s=total, decode_tokens_per_s=statistics.median(each))

    timings = [request() for _ in range(settings.repeats + 1)]
    prefill = [timing.prefill_tokens_per_s for timing in timings[1:]]
    decode = [timing.decode_tokens_per_s for timing in timings[1:]]
    return Speed(
        target=target,
        **settings.model_dump(exclude={"streams"}),
        sweep=tuple(map(at_once, sorted(set(settings.streams)))),
        prefill_tokens_per_s=statistics.median(prefill),
        prefill_spread=statistics.stdev(prefill),
        decode_tokens_per_s=statistics.median(decode),
        decode_spread=statistics.stdev(decode),
    )


def time_request(client: Client, prompt: list[int], output_tokens: int) -> Timing:
    """Prefill ends with the first token; decode runs from there to the last."""
    request = {
        "prompt": prompt,
        "max_tokens": output_tokens,
        "temperature": 0,
        "ignore_eos": True,
        # Each engine's way to keep its prompt cache out of it.
        "cache_prompt": False,
        "cache_salt": uuid.uuid4().hex,
    }
    arrivals = []
    usage: dict[str, Any] = {}
    sent = time.perf_counter()
    for event in client.stream("/v1/completions", request):
        arrivals.append(time.perf_counter())
        usage = event.get("usage") or usage
    counts = (usage.get("prompt_tokens"), usage.get("completion_tokens"))
    if counts != (len(prompt), output_tokens) or len(arrivals) < 2:
        raise VoidTimingError(
            f"the server counted {counts[0]} tokens in and {counts[1]} out, for {len(prompt)} and {output_tokens}."
        )
    if cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens"):
        raise VoidTimingError(f"the server took {cached} prompt tokens from its cache.")
    return Timing(len(prompt) / (arrivals[0] - sent), (output_tokens - 1) / (arrivals[-1] - arrivals[0]))
