"""The table of variants, as the card and the report show it."""

from dataclasses import dataclass
from urllib.parse import quote

from quantship.gate.report import Fidelity
from quantship.manifest.model import Manifest, RunEntry, VariantEntry
from quantship.units import format_bytes
from quantship.variant.names import CHECKPOINT_VARIANTS

ABSENT = "\N{EN DASH}"
_NOTES = {
    "≈": "A top-k estimate from vLLM, which is lower than the full KL divergence.",
    "†": "Measured on llama.cpp's repack of the checkpoint: its weights, without quantized activations or GPU kernels.",
    "‡": "From an earlier release that was scored on other text, so it does not compare with the other rows.",
}


@dataclass(frozen=True)
class Row:
    name: str
    link: str | None
    figures: list[str]
    standing: str


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[Row]
    notes: list[str]


def ordered(manifest: Manifest) -> list[VariantEntry]:
    """The baseline, then from the largest to the smallest."""
    return [manifest.variants[0], *sorted(manifest.variants[1:], key=lambda entry: -(entry.size_bytes or 0))]


def scored_run(entry: VariantEntry) -> RunEntry | None:
    """The full KL divergence goes before an estimate."""
    runs = [(run.fidelity.method == "top-k estimate", run) for run in entry.runs if run.fidelity]
    return min(runs, key=lambda pair: pair[0])[1] if runs else None


def fidelity_of(entry: VariantEntry) -> Fidelity | None:
    return run.fidelity if (run := scored_run(entry)) else entry.fidelity


def is_comparable(manifest: Manifest, entry: VariantEntry) -> bool:
    text = manifest.provenance((scored_run(entry) or entry).release).evaluation
    return text.model_dump(exclude={"origin"}) == manifest.evaluation.model_dump(exclude={"origin"})


def timed_runs(entry: VariantEntry) -> dict[str, RunEntry]:
    """The first on each target and engine, by the words for that place."""
    runs: dict[str, RunEntry] = {}
    for run in (run for run in entry.runs if run.speed):
        runs.setdefault(f"{run.target}, {engine_name(run)}", run)
    return runs


def engine_name(run: RunEntry) -> str:
    return "vLLM" if run.engine == "vllm" else run.engine


def variants_table(manifest: Manifest) -> Table:
    entries = ordered(manifest)
    places = list(dict.fromkeys(place for entry in entries for place in timed_runs(entry)))
    rows = [_row(manifest, entry, places) for entry in entries]
    headings = ["Size", "Bits per weight", "KLD", "Same top token", *(f"Tokens/s on {place}" for place in places)]
    return Table(headings, rows, _notes(rows))


def profiles_table(manifest: Manifest) -> Table | None:
    """Every run, where the table of variants leaves one out."""
    if all(len(entry.runs) <= max(1, len(timed_runs(entry))) for entry in manifest.variants):
        return None
    rows = [
        Row(
            entry.name,
            None,
            [engine_name(run), run.target, run.profile.name, _kld(run.fidelity, _mark(entry, run)), _speed(entry, run)],
            "pass" if run.verdict == "pass" else run.status,
        )
        for entry in ordered(manifest)
        for run in entry.runs
    ]
    return Table(["Engine", "Target", "Profile", "KLD", "Tokens/s"], rows, _notes(rows))


def _row(manifest: Manifest, entry: VariantEntry, places: list[str]) -> Row:
    fidelity, timed = fidelity_of(entry), timed_runs(entry)
    marks = _mark(entry, scored_run(entry)) + ("" if is_comparable(manifest, entry) else "‡")
    figures = [
        format_bytes(entry.size_bytes) if entry.size_bytes else ABSENT,
        f"{entry.bits_per_weight:.2f}" if entry.bits_per_weight else ABSENT,
        _kld(fidelity, marks),
        f"{fidelity.top_token_agreement:.1%}" if fidelity and fidelity.method != "reference" else ABSENT,
        *(_speed(entry, timed.get(place)) for place in places),
    ]
    is_a_file = entry.path not in (None, ".")
    is_a_yardstick = entry is manifest.variants[0] and entry.standing == "pass" and not entry.released
    return Row(
        entry.name,
        quote(entry.path or "") if is_a_file else None,
        figures,
        "baseline" if is_a_yardstick else entry.standing,
    )


def _mark(entry: VariantEntry, run: RunEntry | None) -> str:
    return "†" if run and entry.name in CHECKPOINT_VARIANTS and run.engine == "llama.cpp" else ""


def _kld(fidelity: Fidelity | None, marks: str) -> str:
    if fidelity is None or fidelity.method == "reference":
        return "reference" if fidelity else ABSENT
    estimate = "≈" if fidelity.method == "top-k estimate" else ""
    return f"{estimate}{fidelity.kld:.4f} ± {fidelity.kld_error:.4f}{marks}"


def _speed(entry: VariantEntry, run: RunEntry | None) -> str:
    if not (run and run.speed):
        return ABSENT
    return f"{run.speed.decode_tokens_per_s:,.1f} ({run.speed.prefill_tokens_per_s:,.0f}){_mark(entry, run)}"


def _notes(rows: list[Row]) -> list[str]:
    text = "".join(figure for row in rows for figure in row.figures)
    return [f"{mark} {note}" for mark, note in _NOTES.items() if mark in text]
