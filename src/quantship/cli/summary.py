"""The table that closes a release."""

from rich import box
from rich.table import Table
from rich.text import Text

from quantship.cli.terminal import format_bytes, make_console
from quantship.manifest.model import VariantEntry
from quantship.manifest.release import Release

_HEADINGS = ("Size", "Bits/\nweight", "KLD", "Top\ntoken", "Prefill\ntok/s", "Decode\ntok/s")
_ABSENT = "-"


def print_summary(release: Release, *, stderr: bool) -> None:
    console, manifest = make_console(stderr=stderr), release.manifest
    table = Table("Variant", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for heading in _HEADINGS:
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Verdict", no_wrap=True)
    for variant in manifest.variants:
        table.add_row(*_row(variant))
    for skipped in manifest.skipped:
        table.add_row(skipped.name, *[_ABSENT] * len(_HEADINGS), Text("skipped", "yellow"))
    console.print(f"\n{manifest.source.name} on {manifest.target}", style="bold")
    console.print(table, soft_wrap=False)
    console.print()
    for variant in manifest.variants:
        for finding in variant.findings:
            if finding.severity != "info":
                style = "red" if finding.severity == "error" else "yellow"
                console.print(Text.assemble((f"{variant.name} {finding.severity}: ", style), finding.message))
    for skipped in manifest.skipped:
        console.print(Text.assemble((f"{skipped.name} skipped: ", "yellow"), skipped.reason))
    released = [variant.name for variant in manifest.variants if variant.released]
    console.print(f"Released {', '.join(released)} in" if released else "Nothing was released. The evidence is in")
    console.print(str(release.folder), style="bold")
    if release.mlflow_run_id:
        console.print("Compare the variants in MLflow: quantship ui", style="dim")


def _row(variant: VariantEntry) -> list[str | Text]:
    fidelity, speed = variant.fidelity, variant.speed
    quality = [_ABSENT, _ABSENT]
    if fidelity and fidelity.method == "reference":
        quality = ["reference", _ABSENT]
    elif fidelity:
        quality = [f"{fidelity.kld:.4f} ±{fidelity.kld_error:.4f}", f"{fidelity.top_token_agreement:.1%}"]
    return [
        variant.name,
        format_bytes(variant.size_bytes) if variant.size_bytes else _ABSENT,
        f"{variant.bits_per_weight:.2f}" if variant.bits_per_weight else _ABSENT,
        *quality,
        f"{speed.prefill_tokens_per_s:,.0f}" if speed else _ABSENT,
        f"{speed.decode_tokens_per_s:,.1f}" if speed else _ABSENT,
        Text("pass", "green") if variant.verdict == "pass" else Text(variant.status, "bold red"),
    ]
