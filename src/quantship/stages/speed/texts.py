"""Times an embedding model or a reranker, in texts a second."""

import statistics
import time

from quantship.api.findings import Metric
from quantship.api.retrieval import TEXTS_PER_S
from quantship.core.progress import Activity
from quantship.recipe.gate import BenchmarkSettings
from quantship.serving.client import Client, RequestRefusedError
from quantship.serving.retrieval import embed, load_pairs, rerank
from quantship.source.task import Task
from quantship.stages.speed.points import margin_of_error
from quantship.stages.speed.requests import InvalidTimingError


def time_texts(client: Client, task: Task, settings: BenchmarkSettings, activity: Activity) -> Metric:
    """Send all the test passages in one request, until the rate is as precise as asked for or a limit is reached."""
    pairs, rates, seconds = load_pairs(), list[float](), 0.0
    activity.total = settings.repeats + 1
    for number in range(max(settings.repeats, settings.most_repeats) + 1):
        # The number keeps a decoder from finding a text in its prompt cache.
        texts = [f"{number} {pair.passage}" for pair in pairs]
        began, cpu_began = time.perf_counter(), time.thread_time()
        try:
            if task == "embedding":
                embed(client, texts)
            else:
                rerank(client, pairs[number % len(pairs)].query, texts)
        except RequestRefusedError as error:
            raise InvalidTimingError(f"the server refused a request ({error}).") from error
        # On a GPU, parsing the vectors here can take as long as computing them there.
        elapsed = time.perf_counter() - began - (time.thread_time() - cpu_began)
        activity.advance()
        if number == 0:  # the warm-up
            continue
        rates.append(len(texts) / elapsed)
        seconds += elapsed
        if len(rates) >= settings.repeats:
            is_tight = margin_of_error(rates) <= settings.precision * statistics.fmean(rates)
            if is_tight or seconds + elapsed > settings.max_seconds:
                break
    mean, margin = statistics.fmean(rates), margin_of_error(rates)
    return Metric(name=TEXTS_PER_S, value=mean, interval=(max(0, mean - margin), mean + margin), better="higher")
