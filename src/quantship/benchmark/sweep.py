"""Which points are measured."""

from dataclasses import dataclass, replace

from quantship.benchmark.point import SPARE_TOKENS, Shape
from quantship.benchmark.speed import Gap
from quantship.engine.server import Server
from quantship.errors import InputError
from quantship.recipe.benchmark import BenchmarkSettings
from quantship.target.catalog import CPU, Target, known_targets


@dataclass(frozen=True)
class Sweep:
    headline: Shape
    lengths: tuple[Shape, ...]
    streams: tuple[Shape, ...]
    left_out: tuple[Gap, ...]


def plan_sweep(server: Server, settings: BenchmarkSettings) -> Sweep:
    context_tokens = server.traits().context_tokens
    headline = headline_of(settings, context_tokens)
    # Nothing is known of an endpoint's machine, and it may have other users.
    target = known_targets().get(CPU if server.target == "unknown" else server.target, Target())
    lengths = target.prompt_lengths if settings.prompt_lengths is None else settings.prompt_lengths
    streams = target.streams if settings.streams is None else settings.streams
    left_out = []

    def is_possible(shape: Shape, is_asked_for: bool) -> bool:
        if context_tokens and shape.needs.context_tokens > context_tokens:
            reason = f"It does not fit the context of {context_tokens:,} tokens."
        elif not is_asked_for and server.has_room_for(headline.needs) and not server.has_room_for(shape.needs):
            reason = "Its cache does not fit the memory."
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


def headline_of(settings: BenchmarkSettings, context_tokens: int | None) -> Shape:
    """It shrinks to fit a short context."""
    wanted = settings.prompt_tokens + settings.output_tokens
    share = min(1, (context_tokens - SPARE_TOKENS) / wanted) if context_tokens else 1
    return Shape(1, int(settings.prompt_tokens * share), int(settings.output_tokens * share))


def require_context(settings: BenchmarkSettings, context_tokens: int | None, *, is_headline_fixed: bool) -> None:
    """The usual headline may always shrink."""
    is_usual = headline_of(settings, None) == headline_of(BenchmarkSettings(), None)
    lengths = [
        *(settings.prompt_lengths or ()),
        *([settings.prompt_tokens] if is_headline_fixed and not is_usual else []),
    ]
    if lengths and context_tokens and max(lengths) + settings.output_tokens + SPARE_TOKENS > context_tokens:
        raise InputError(
            f"{max(lengths):,} tokens in and {settings.output_tokens:,} out exceed the context of {context_tokens:,}.",
            f"Ask the benchmark for at most {context_tokens - SPARE_TOKENS:,} together.",
        )
