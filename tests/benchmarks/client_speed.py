"""Usage: python -m tests.benchmarks.client_speed [TOKENS_PER_SECOND...]

Times a mock of vLLM that decodes at these total rates, with the benchmark's own code. It needs two idle cores.
The last columns say how long after the mock sent a token the client timed it.
"""

import sys

import numpy as np

from quantship.core.machine import Target
from quantship.core.progress import Activity
from quantship.engines.endpoint import open_endpoint
from quantship.recipe.gate import BenchmarkSettings
from quantship.serving.dialect import COMPLETION
from quantship.stages.speed.points import RequestShape, measure_point
from quantship.stages.speed.requests import ClientBoundError
from tests.benchmarks.mock_vllm import mock_vllm

ROUND_TOKENS = 8192
COLUMNS = (
    "Mock tok/s",
    "Streams",
    "Output tok/s",
    "Client CPU",
    "CPU us/token",
    "Next token p50 ms (true)",
    "First token late, p50 ms",
    "Any token late, p50 / p99 ms",
)


def measure(client, streams, step_seconds):
    shape = RequestShape(streams, 512, max(128, ROUND_TOKENS // streams))
    try:
        point = measure_point(client, shape, 3, BenchmarkSettings(max_repeats=3), Activity("")).point
        output, gap = f"{point.output_tokens_per_s:,.0f}", f"{point.time_between_tokens.p50_ms:.3f}"
    except ClientBoundError as error:
        print(error, file=sys.stderr)
        output = gap = "void"
    request = {"prompt": [1000] * shape.prompt_tokens, "max_tokens": shape.output_tokens}
    timed = client.stream_together(COMPLETION, [request | {"cache_salt": str(number)} for number in range(streams)])
    sent = client.http.get("/times").json()
    arrived = [[chunk.arrived_at for chunk in stream.draft.chunks] for stream in timed.streams]
    late_ms = 1000 * (np.array(arrived) - np.array([sent[str(number)] for number in range(streams)]))
    return (
        output,
        f"{timed.cpu_seconds / timed.seconds:.0%}",
        f"{1e6 * timed.cpu_seconds / late_ms.size:.1f}",
        f"{gap} ({1000 * step_seconds:.3f})",
        f"{np.median(late_ms[:, 0]):.2f}",
        f"{np.median(late_ms):.2f} / {np.percentile(late_ms, 99):.2f}",
    )


if __name__ == "__main__":
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for rate in map(int, sys.argv[1:] or (60_000, 100_000)):
        for streams in (*Target().streams, 256):
            with mock_vllm(streams / rate) as url, open_endpoint(url).running(None, None) as client:
                figures = measure(client, streams, streams / rate)
            print("|", " | ".join((f"{rate:,}", str(streams), *figures)), "|", flush=True)
