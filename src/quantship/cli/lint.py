"""`quantship lint`."""

from rich.text import Text

from quantship.cli.terminal import make_console, showing_progress
from quantship.errors import ExitStatus
from quantship.lint.lint import LintReport, lint
from quantship.lint.node import Node
from quantship.locations import home_folder
from quantship.recipe.load import read_document
from quantship.store.store import Store
from quantship.toolchains.vllm import release_of

_STYLES = {"error": "bold red", "warning": "yellow", "info": "dim"}


def run(file: str, vllm_version: str | None, as_json: bool) -> ExitStatus:
    document = read_document(file)
    with showing_progress():
        [report] = lint(Store(home_folder()), [document], vllm_version)
    if as_json:
        print(report.model_dump_json(indent=2))
    else:
        _print_report(report, Node(document.data)["model"]["min_vllm_version"].text)
    return ExitStatus.PASSED if report.verdict == "pass" else ExitStatus.REJECTED


def _print_report(report: LintReport, written_for: str) -> None:
    console = make_console()
    for finding in report.findings:
        console.print(Text.assemble((f"{finding.severity:>7} ", _STYLES[finding.severity]), finding.message))
        for place in finding.places:
            console.print(f"{'':8}at {place}", style="dim")
        if finding.combinations:
            console.print(f"{'':8}in {finding.combinations}, with vLLM {finding.vllm_version}", style="dim")
    if report.vllm_versions:
        count = f"{report.combinations:,} combination{'s' * (report.combinations != 1)}"
        scope = f"{count} checked with vLLM {' and '.join(report.vllm_versions)}"
    else:
        scope = (
            "vLLM was not asked"
            if any(finding.severity != "info" for finding in report.findings)
            else "it gives vLLM no flag or variable"
        )
    verdict = ("passes", "bold green") if report.verdict == "pass" else ("fails", "bold red")
    console.print(Text.assemble(f"{report.file} ", verdict, f": {scope}."))
    is_older = all(() < release_of(written_for) < release_of(version) for version in report.vllm_versions)
    if is_older and any(finding.severity == "error" and finding.vllm_version for finding in report.findings):
        console.print(f"It names vLLM {written_for} as its oldest. To ask that one, add --vllm-version {written_for}.")
