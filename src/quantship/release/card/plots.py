"""Draws two plots: KL divergence against size, and speed. The images are reproducible and cached."""

import functools
import importlib.metadata
import io
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from quantship.api.manifest import QUALITY_PLOT, SPEED_PLOT, Manifest
from quantship.core.files import sha256_json, write_atomically
from quantship.manifest.runs import describe_verdict, find_fidelity, find_scored_run, is_emulated, is_proxy_run
from quantship.release.card import table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CACHE_VERSION = 3
_BLUE, _RED, _GREY = "#0072b2", "#d55e00", "#6b7280"
_PLACE_COLOURS = (_BLUE, "#009e73", "#e69f00", "#cc79a7", "#56b4e9", _RED)
_STYLE = {
    "text.parse_math": False,  # a name may hold dollar signs
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e5e7eb",
}


class _Point(NamedTuple):
    label: str
    size_bytes: int
    kld: float
    error: float
    passed: bool


class _Bar(NamedTuple):
    variant: str
    place: str
    decode: tuple[float, float]
    """The median and the spread."""
    prefill: tuple[float, float]
    mark: str


def draw_plots(home: Path, manifest: Manifest) -> dict[str, bytes]:
    """Return the PNG files by their paths in a release folder. A plot without data is left out."""
    points, bars, drawn = _list_points(manifest), _list_bars(manifest), {}
    if points:
        baseline = manifest.variants[0]
        scale = table.describe_reference(manifest), table.describe_text(manifest.evaluation)
        drawn[QUALITY_PLOT] = _draw_cached(home, _draw_quality, (points, baseline.name, baseline.size_bytes, *scale))
    if bars:
        drawn[SPEED_PLOT] = _draw_cached(home, _draw_speed, (bars, table.find_shared_lengths(manifest)))
    return drawn


def _list_points(manifest: Manifest) -> tuple[_Point, ...]:
    points = []
    for entry in table.sort_variants(manifest):
        fidelity, verdict = find_fidelity(entry), describe_verdict(entry)
        if not (fidelity and fidelity.kld > 0 and entry.size_bytes and table.is_comparable(manifest, entry)):
            continue
        notes, run = [], find_scored_run(entry)
        if fidelity.method == "top-k estimate":
            notes.append("top-k estimate")
        if is_emulated(fidelity):
            notes.append("emulated")
        elif is_proxy_run(entry, run):
            notes.append("repack")
        if run and run.file_fidelity:
            notes.append("with its KV cache type")
        if verdict != "pass":
            notes.append(verdict)
        label = f"{entry.name} ({', '.join(notes)})" if notes else entry.name
        points.append(_Point(label, entry.size_bytes, fidelity.kld, fidelity.kld_error, verdict == "pass"))
    return tuple(points)


def _list_bars(manifest: Manifest) -> tuple[_Bar, ...]:
    columns = table.group_speeds(manifest)
    return tuple(
        _Bar(
            f"{entry.name} repack" if is_proxy_run(entry, run) else entry.name,
            label,
            (speed.decode_tokens_per_s, speed.decode_spread),
            (speed.prefill_tokens_per_s, speed.prefill_spread),
            table.mark_speed(speed),
        )
        for entry in table.sort_variants(manifest)
        for label, runs in columns.items()
        if (run := runs.get(entry.name)) and (speed := run.speed) and not entry.withdrawn
    )


def _draw_cached(home: Path, draw: Callable[..., None], data: tuple[Any, ...]) -> bytes:
    key = sha256_json([draw.__name__, data, _CACHE_VERSION, importlib.metadata.version("matplotlib")])
    path = home / "store" / "plots" / f"{key[:32]}.png"
    if not path.is_file():
        write_atomically(path, _render_png(draw, data))
    return path.read_bytes()


@functools.lru_cache(64)
def _render_png(draw: Callable[..., None], data: tuple[Any, ...]) -> bytes:
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]):
        figure, png = Figure(figsize=(8, 4), dpi=120, layout="constrained"), io.BytesIO()
        draw(figure, *data)
        figure.savefig(png, format="png", metadata={"Software": None})
    return png.getvalue()


def _draw_quality(
    figure: "Figure", points: tuple[_Point, ...], baseline: str, baseline_bytes: int | None, reference: str, text: str
) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    axes = figure.subplots()
    unit, scale = ("GB", 1e9) if max(point.size_bytes for point in points) >= 1e9 else ("MB", 1e6)
    # The line is the Pareto front: no smaller file has a lower KL divergence than these.
    front = [p for p in points if p.passed and not any(o.passed and _pareto_dominates(o, p) for o in points)]
    axes.plot([p.size_bytes / scale for p in front], [p.kld for p in front], color=_BLUE, alpha=0.35)
    for point in points:
        where, colour = (point.size_bytes / scale, point.kld), _BLUE if point.passed else _RED
        axes.errorbar(*where, yerr=point.error, fmt="o" if point.passed else "X", color=colour, capsize=3)
        axes.annotate(point.label, where, xytext=(7, 4), textcoords="offset points", color=colour)
    axes.set_yscale("log")
    axes.set_ylim(min(point.kld for point in points) / 1.7, max(point.kld for point in points) * 1.7)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.margins(x=0.2)
    axes.grid()
    baseline_size = f"; {baseline} has {baseline_bytes / scale:,.4g}" if baseline_bytes else ""
    axes.set(xlabel=f"Size in {unit}{baseline_size}", ylabel=f"KL divergence from {reference}")
    axes.set_title("KL divergence against size: lower and further left is better", loc="left")
    figure.supxlabel(f"Evaluation text: {text}", fontsize="small", color=_GREY)


def _pareto_dominates(one: _Point, other: _Point) -> bool:
    return one.size_bytes <= other.size_bytes and one.kld < other.kld


def _draw_speed(figure: "Figure", bars: tuple[_Bar, ...], lengths: str | None) -> None:
    variants, places = list(dict.fromkeys(bar.variant for bar in bars)), list(dict.fromkeys(b.place for b in bars))
    figure.set_figheight(1.8 + 0.3 * len(variants) * len(places))
    height = 0.75 / len(places)
    for axes, phase in zip(figure.subplots(ncols=2, sharey=True), ("decode", "prefill"), strict=True):
        for number, place in enumerate(places):
            own = [bar for bar in bars if bar.place == place]
            rows = [variants.index(bar.variant) + (number - (len(places) - 1) / 2) * height for bar in own]
            speeds, spreads = zip(*(getattr(bar, phase) for bar in own), strict=True)
            colour, label = _PLACE_COLOURS[number % len(_PLACE_COLOURS)], place if phase == "decode" else None
            drawn = axes.barh(rows, speeds, height, xerr=spreads, color=colour, ecolor=_GREY, label=label)
            labels = [f"{speed:,.{int(speed < 100)}f}{bar.mark}" for speed, bar in zip(speeds, own, strict=True)]
            axes.bar_label(drawn, labels, padding=4)
        axes.set_yticks(range(len(variants)), variants)
        axes.set_ylim(len(variants) - 0.5, -0.5)
        axes.margins(x=0.18)
        axes.grid(axis="x")
        axes.set_title(f"{phase.capitalize()}, tokens/s", loc="left")
    caption = [f"One stream, {lengths}." if lengths else "One stream."]
    if any(table.BUSY in bar.mark for bar in bars):
        caption.append(f"{table.BUSY} {table.BUSY_NOTE}")
    figure.suptitle("\n".join(caption), fontsize="small", color=_GREY)
    columns = 3 if max(map(len, places)) < 30 else 1
    figure.legend(loc="outside lower center", ncols=min(len(places), columns), frameon=False)
