"""Checks an artifact or an endpoint, from the command's options to its result."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from quantship.check.checker import Checker, damaged
from quantship.check.result import Checked, Result, result_of
from quantship.engine.endpoint import Endpoint, open_endpoint
from quantship.errors import BadArtifactError
from quantship.gate.behaviour.probes import chosen_probes
from quantship.gate.report import Finding, GateReport, NotRun
from quantship.gate.required import NOT_SCORED, unmet_checks
from quantship.locations import home_folder
from quantship.manifest.model import FileEntry
from quantship.plan.request import with_canonical_limits
from quantship.recipe.gate import Depth
from quantship.recipe.load import load_recipe
from quantship.source.source import resolve_source
from quantship.store.store import Store
from quantship.variant.gguf.artifact import Artifact, read_contents
from quantship.variant.gguf.found import open_gguf
from quantship.variant.modelopt.contents import read_export_contents
from quantship.variant.modelopt.export import Export
from quantship.variant.modelopt.found import open_export


def make_checker(
    source: str | None, recipe_name: str, depth: Depth | None, probe_files: Sequence[Path], profile: str | None
) -> Checker:
    recipe = load_recipe(recipe_name)
    files = (*recipe.gate.probe_files, *(path.expanduser().absolute() for path in probe_files))
    gate = with_canonical_limits(recipe.gate).model_copy(
        update={"depth": depth or recipe.gate.depth, "probe_files": files}
    )
    chosen_probes(gate)
    resolved = resolve_source(source, recipe.source) if source else None
    return Checker(Store(home_folder()), recipe.model_copy(update={"gate": gate}), resolved, profile)


def check_artifact(checker: Checker, path: Path, variant: str | None = None) -> Result:
    """`variant` is the name of a tuned GGUF, which its header does not tell."""
    path, home = path.expanduser().absolute(), checker.store.home
    checker.store.pins.add_release_of(path)
    try:
        found = (
            open_export(home, path)
            if path.is_dir() and not _only_gguf(path)
            else open_gguf(home, _only_gguf(path) or path)
        )
    except BadArtifactError as error:
        report = damaged([Finding(check=error.check, severity="error", message=error.message)])
        return result_of(Checked(name=path.name), report)
    if variant and isinstance(found, Artifact):
        found = replace(found, variant=variant)
    report = checker.checkpoint(found) if isinstance(found, Export) else checker.gguf(found)
    return _result(checker, _facts(path.name, found), report)


def check_endpoint(checker: Checker, url: str, model: str | None) -> Result:
    endpoint = open_endpoint(url, model)
    return _result(checker, Checked(name=endpoint.model), checker.endpoint(endpoint))


def _only_gguf(path: Path) -> Path | None:
    """A folder may hold just the parts of one split file."""
    first_parts = list(path.glob("*-00001-of-*.gguf")) if path.is_dir() else []
    return first_parts[0] if len(first_parts) == 1 else None


def _facts(name: str, found: Artifact | Export) -> Checked:
    files = found.files if isinstance(found, Export) else {file.path.name: file for file in found.files}
    entries = tuple(FileEntry(path=path, size_bytes=f.size_bytes, sha256=f.sha256) for path, f in files.items())
    with suppress(BadArtifactError):  # the report says so
        contents = read_export_contents(found) if isinstance(found, Export) else read_contents(found)
        return Checked(
            name=name, files=entries, bits_per_weight=contents.bits_per_weight, type_shares=contents.type_shares
        )
    return Checked(name=name, files=entries)


def _result(checker: Checker, checked: Checked, report: GateReport) -> Result:
    server, settings = checker.served, checker.recipe.gate
    facts: dict[str, str] = {"depth": settings.depth}
    if server:
        facts["engine"] = server.engine
    if server and not isinstance(server, Endpoint):
        facts |= {"target": server.target, "profile": server.profile.name}
    if report.passed:
        if all(note.check != "regression" for note in report.not_run):
            report = report.adding([NotRun(check="regression", reason="Only a release has a previous one.")])
        unrun = [*([] if report.fidelity else [NOT_SCORED]), *report.not_run]
        report = report.adding(unmet_checks(unrun, settings.required_checks))
    return result_of(checked.model_copy(update=facts), report, checker.store.home)
