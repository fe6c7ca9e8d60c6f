"""Chooses a release's timings, and the server's capacity for each. `plan` uses the same choices to show the servers."""

from quantship.api.stages import Trial
from quantship.core.machine import CPU
from quantship.recipe.gate import BenchmarkSettings
from quantship.recipe.model import Recipe
from quantship.serving.server import Needs, Server
from quantship.stages.speed.points import SPARE_TOKENS, RequestShape, plan_headline

_WORKLOAD_PROMPT_TOKENS = 512


def choose_settings(trial: Trial, recipe: Recipe, *, is_swept: bool) -> BenchmarkSettings:
    """Return a release's settings for one run. With layers on the CPU, a sweep is made only if it is asked for."""
    server = trial.server
    headline = plan_headline(recipe.benchmark, server.traits().context_tokens)
    is_on_cpu = server.target == CPU or not server.has_room_for(headline.needs)
    settings = recipe.benchmark.for_release(recipe.gate.depth, is_on_cpu=is_on_cpu)
    if trial.plain:
        settings = settings.only_as_asked()
    return settings if is_swept else settings.without_a_sweep()


def size_for_series(server: Server, shape: RequestShape, series: tuple[RequestShape, ...]) -> Needs:
    """Size the server for the largest point that fits, so that it starts once for the series."""
    return max([shape, *(other for other in series if server.has_room_for(other.needs))]).needs


def size_for_workloads(server: Server, settings: BenchmarkSettings) -> Needs:
    context_tokens = server.traits().context_tokens
    wanted = _WORKLOAD_PROMPT_TOKENS + plan_headline(settings, context_tokens).output_tokens + SPARE_TOKENS
    return Needs(min(wanted, context_tokens or wanted))


def prefer_gate_server(server: Server, needs: Needs, gate_needs: Needs | None) -> Needs:
    """Use the gate's command where it will do, whether or not that server happens to be still running."""
    if gate_needs and gate_needs.covers(needs) and server.has_room_for(gate_needs):
        return gate_needs
    return needs
