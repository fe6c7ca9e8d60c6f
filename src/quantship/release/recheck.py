"""Runs the gate again on the variants of a finished release, for `verify --deep` and after engine upgrades."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from quantship.api.evals import EVALS
from quantship.api.findings import Finding
from quantship.api.manifest import Manifest, Provenance, VariantEntry
from quantship.api.source_entry import SourceEntry
from quantship.core.errors import InputError
from quantship.core.store import Store
from quantship.corpus.text import BUILT_IN
from quantship.manifest.local import ReleaseFolder
from quantship.pipeline.check import CheckRequest, check_artifact
from quantship.pipeline.plan import with_canonical_limits
from quantship.recipe.gate import Depth
from quantship.recipe.model import Recipe, SourceSettings
from quantship.release.hub.remote import Remote
from quantship.source.checkpoint import download, fetch_checkpoint
from quantship.source.mends import open_source
from quantship.source.source import ADAPTER_CONFIG, Source

# Anyone can write a manifest, so only these plain values are taken from it: no command, fork, flag or file.
_GATE_KEYS = (
    "depth",
    "answer_tokens",
    "reasoning_tokens",
    "seed",
    "reference",
    "transformers",
    "fine_tune",
    "retrieval",
)


def fetch_released(store: Store, remote: Remote, manifest: Manifest) -> ReleaseFolder:
    names = [file.path for entry in manifest.released for file in entry.files]
    return ReleaseFolder(download(store, remote.repo, names, remote.repo.id.partition("/")[2]).folder, manifest)


def gate_again(
    store: Store,
    folder: Path,
    manifest: Manifest,
    source: str | None,
    own: Recipe | None,
    depth: Depth | None,
    base: str | None = None,
) -> Iterator[Finding]:
    """`source` and `base` replace the manifest's, which does not say where a local folder is."""
    if not manifest.released:
        return
    resolved, warnings = _open_recorded_source(manifest.source, source, base, (own or Recipe()).source)
    if resolved:
        warnings += _compare_weights(store, resolved, manifest.source)
    yield from (Finding(check="source", severity="warning", message=message) for message in warnings)
    for entry in manifest.released:
        provenance = manifest.provenance(entry.release)
        recipe = own or _read_gate_recipe(provenance)
        if not own and provenance.evaluation.origin != BUILT_IN:
            message = (
                f"{entry.name} was scored on {provenance.evaluation.origin}, but this check uses the built-in text and "
                "limits. Pass --recipe to use the original text."
            )
            yield Finding(check="evaluation", severity="warning", message=message)
        gate = with_canonical_limits(recipe.gate).model_copy(update={"depth": depth or recipe.gate.depth})
        request = CheckRequest(store, recipe.model_copy(update={"gate": gate}), resolved)
        result = check_artifact(request, folder / (entry.path or "."), entry.name)
        yield from (_attribute_finding(finding, entry) for finding in result.findings if finding.severity != "info")
        checks = [note.check for note in result.not_run]
        if entry.evals and not result.evals:  # tasks may run code, so they are never taken from a manifest
            checks.append(EVALS)
        skipped = ", ".join(dict.fromkeys(checks)) or "none"
        message = f"{entry.name}: {result.verdict} with --depth {gate.depth}. Checks that did not run: {skipped}."
        yield Finding(check="gate", severity="info", message=message)


def _open_recorded_source(
    recorded: SourceEntry, given: str | None, base: str | None, settings: SourceSettings
) -> tuple[Source | None, list[str]]:
    """Open as much of the source and its base model as is available, and return warnings about the rest."""
    if not (source := given or recorded.pinned):
        return None, ["The source was a local folder, so the variants are not compared with it. Pass --source FOLDER."]
    had_adapter = any(file.path == ADAPTER_CONFIG for file in recorded.files)
    settings = settings.model_copy(update={"ignore_adapter": not had_adapter, "name": recorded.name})
    bases = [base] if base else _list_pinned_bases(recorded) or [*filter(None, [settings.base])]
    # An adapter that the user has named may find its base model through its own config.
    if recorded.base and not bases and not (given and recorded.is_adapter):
        compared = "the merged adapter" if recorded.is_adapter else "it"
        message = (
            f"The base model was a local folder, so the variants are not compared with {compared}. Pass --base FOLDER."
        )
        return None if recorded.is_adapter else open_source(source, settings), [message]
    try:
        return open_source(source, settings, bases), []
    except InputError as error:
        if not bases or base or recorded.is_adapter:
            raise
        # A full fine-tune can be checked by someone who has no access to its base.
        alone = open_source(source, settings.model_copy(update={"base": None}))
        return alone, [f"{error.cause} The check goes on without it."]


def _compare_weights(store: Store, source: Source, recorded: SourceEntry) -> Iterator[str]:
    """Warn of other weights than the release was made from, since the gate would blame the variants for them."""
    pairs = zip(source.with_merged_bases(), recorded.with_merged_bases(), strict=False)
    for depth, (ours, entry) in enumerate(pairs):
        hashes = {file.sha256 for file in fetch_checkpoint(store, ours).weight_files}
        if not hashes <= {file.sha256 for file in entry.files}:
            noun, flag = ("base model", "--base") if depth else ("source", "--source")
            yield (
                f"The weight files of {ours.origin} are not those of the {noun} that the release was made from, "
                f"so a sound variant may fail. Pass that {noun} as {flag}."
            )


def _list_pinned_bases(source: SourceEntry) -> list[str]:
    """List the base models as Hub addresses. Anyone can write a manifest, so none may name a folder of this machine."""
    base = source.base
    return [f"hf://{base.pinned}", *_list_pinned_bases(base)] if base and base.pinned else []


def _read_gate_recipe(provenance: Provenance) -> Recipe:
    gate, evaluation = provenance.recipe.get("gate") or {}, provenance.recipe.get("evaluation") or {}
    limits = ("limits", "limits_by_variant") if provenance.evaluation.origin == BUILT_IN else ()
    sections = {
        "gate": {key: gate[key] for key in (*_GATE_KEYS, *limits) if key in gate},
        "evaluation": {key: value for key, value in evaluation.items() if key == "positions"},
    }
    try:
        return Recipe.model_validate(sections)
    except ValidationError as error:
        raise InputError(
            "The gate's settings in the manifest cannot be read.", "Pass a recipe with --recipe."
        ) from error


def _attribute_finding(finding: Finding, entry: VariantEntry) -> Finding:
    if finding.check in {waiver.check for waiver in entry.waivers}:
        return Finding(check=finding.check, severity="warning", message=f"{entry.name}, waived: {finding.message}")
    return finding.model_copy(update={"message": f"{entry.name}: {finding.message}"})
