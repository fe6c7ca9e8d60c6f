"""Turns the variants' outcomes into manifests and release folders, one for each repo that they would go to."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from quantship.corpus.text import Corpus, Text
from quantship.files import sha256_json
from quantship.gate.transcript import as_lines
from quantship.manifest.model import MANIFEST_NAME, FileEntry, Manifest, TextEntry, VariantEntry
from quantship.manifest.outcome import Outcome
from quantship.manifest.release import Release
from quantship.manifest.run import source_entry
from quantship.plan.request import Request
from quantship.publish.folder import fill
from quantship.publish.serve_recipe import RECIPE_NAME, serve_recipe
from quantship.source.checkpoint import Checkpoint
from quantship.source.selection import LICENCE_PATTERNS, matching
from quantship.store.step import StoredFile
from quantship.store.store import Store
from quantship.target.machine import this_machine
from quantship.variant.gguf.artifact import Artifact
from quantship.variant.gguf.imatrix import IMATRIX_NAME
from quantship.variant.modelopt.export import Export
from quantship.variant.names import BASELINE, CHECKPOINT_VARIANTS, NVFP4_GGUF


@dataclass(frozen=True)
class Evidence:
    """What a release was made from and with."""

    request: Request
    checkpoint: Checkpoint
    corpus: Corpus
    imatrix: StoredFile | None
    tools: Mapping[str, str]


@dataclass
class _Folder:
    entries: list[VariantEntry] = field(default_factory=list)
    stored: dict[str, StoredFile] = field(default_factory=dict)
    written: dict[str, bytes] = field(default_factory=dict)
    projector: str | None = None

    def add_transcripts(self, outcome: Outcome) -> None:
        for run in outcome.runs:
            if run.report and run.transcripts:
                self.written[run.transcripts] = as_lines(run.report.transcripts)

    def add(self, outcome: Outcome, entry: VariantEntry) -> None:
        self.entries.append(entry)
        self.add_transcripts(outcome)
        if entry.released:
            self.stored |= outcome.files
            if isinstance(outcome.artifact, Artifact) and (projector := outcome.artifact.projector):
                self.projector = projector.path.name
                self.stored[self.projector] = projector

    def facts(self) -> dict[str, Any]:
        facts = {path: (file.size_bytes, file.sha256) for path, file in self.stored.items()}
        facts |= {path: (len(data), hashlib.sha256(data).hexdigest()) for path, data in self.written.items()}
        files = tuple(FileEntry(path=path, size_bytes=size, sha256=sha) for path, (size, sha) in sorted(facts.items()))
        return {"files": files, "projector": self.projector}


def assemble(store: Store, evidence: Evidence, outcomes: Sequence[Outcome]) -> Release:
    """The baseline is the first outcome. Every folder's manifest has it, beside the folder's own variants."""
    request, model = evidence.request, evidence.checkpoint.name
    names = {outcome.name: _folder_name(model, outcome.name) for outcome in outcomes}
    is_baseline_shipped = BASELINE in request.variants.names and request.engines.llama_cpp
    wanted = [name for variant, name in names.items() if variant != BASELINE or is_baseline_shipped]
    folders = {name: _Folder() for name in sorted(wanted, key=names[BASELINE].__ne__) or [names[BASELINE]]}
    names[BASELINE] = first = next(iter(folders))

    def entry_of(outcome: Outcome, folder: str, is_wanted: bool) -> VariantEntry:
        return outcome.entry(folder, is_wanted, request.recipe, this_machine())

    for name, folder in folders.items():
        is_gguf = name == _folder_name(model, BASELINE)
        own = _baseline_for(outcomes[0], is_gguf, is_only_folder=len(folders) == 1)
        folder.add(own, entry_of(own, name, is_gguf and is_baseline_shipped))
    # As a whole, the baseline has the runs of both engines, and is released if its GGUF is.
    shipped = folders[first].entries[0].model_dump(include={"released", "clearance", "path"})
    entries = [entry_of(outcomes[0], first, is_wanted=False).model_copy(update=shipped)]
    folders[first].add_transcripts(outcomes[0])
    for outcome in outcomes[1:]:
        folder, entry = folders[names[outcome.name]], entry_of(outcome, names[outcome.name], is_wanted=True)
        entries.append(entry)
        folder.add(outcome, entry)
        if isinstance(outcome.artifact, Export) and entry.released:
            folder.written[RECIPE_NAME] = serve_recipe(request, outcome.artifact, entry).encode()
    _add_shared_files(evidence, folders)

    manifest = _manifest(evidence, entries, folders[first])
    parent = store.home / "releases" / model / release_id(manifest)
    for name, folder in folders.items():
        text = _manifest(evidence, folder.entries, folder).model_dump_json(indent=2)
        fill(parent / name, folder.stored, folder.written | {MANIFEST_NAME: f"{text}\n".encode()})
    paths = {
        entry.name: parent / names[entry.name] / entry.path if entry.path else outcome.stored_path
        for outcome, entry in zip(outcomes, entries, strict=True)
    }
    return Release(
        manifest=manifest,
        folders=tuple(parent / name for name in folders),
        paths={name: path for name, path in paths.items() if path},
        errors={outcome.name: outcome.failure for outcome in outcomes if outcome.failure},
        steps=tuple(store.runs),
    )


def release_id(manifest: Manifest) -> str:
    """A rerun that changes nothing is the same release; any other leaves the earlier ones alone."""
    return sha256_json(manifest.model_dump(mode="json"))[:12]


def _folder_name(model: str, variant: str) -> str:
    return f"{model}-{variant if variant in CHECKPOINT_VARIANTS else 'GGUF'}"


def _baseline_for(whole: Outcome, is_gguf: bool, is_only_folder: bool) -> Outcome:
    if is_only_folder:
        return whole
    in_vllm = whole.as_baseline_of("vllm")
    return in_vllm if in_vllm.runs and not is_gguf else whole.as_baseline_of("llama.cpp")


def _add_shared_files(evidence: Evidence, folders: Mapping[str, _Folder]) -> None:
    checkpoint = evidence.checkpoint
    for folder in folders.values():
        licences = (name for name in matching(checkpoint.sha256, LICENCE_PATTERNS) if name not in folder.stored)
        folder.written |= {name: (checkpoint.folder / name).read_bytes() for name in licences}
        # The user's own matrix holds the path of their text.
        is_ours = evidence.request.recipe.gguf.imatrix == "compute"
        if is_ours and evidence.imatrix and any(entry.released and _uses_imatrix(entry) for entry in folder.entries):
            folder.stored[IMATRIX_NAME] = evidence.imatrix


def _uses_imatrix(entry: VariantEntry) -> bool:
    return entry.name not in (BASELINE, NVFP4_GGUF, *CHECKPOINT_VARIANTS)


def _manifest(evidence: Evidence, entries: Sequence[VariantEntry], folder: _Folder) -> Manifest:
    request, corpus = evidence.request, evidence.corpus
    imatrix = evidence.imatrix if any(map(_uses_imatrix, entries)) else None
    # The engines can differ: without nvcc, llama.cpp runs on the CPU of a machine that has GPUs.
    own = [run.target for entry in reversed(folder.entries) for run in entry.runs] or [request.engines.target]
    measured = {run.target for entry in entries for run in entry.runs}
    others = (target for target in request.recipe.targets if target not in measured)
    return Manifest(
        verdict="pass" if all(entry.verdict == "pass" for entry in entries) else "fail",
        blame=next((entry.blame for entry in entries if entry.blame), None),
        source=source_entry(evidence.checkpoint),
        recipe=request.recipe.public(),
        tools=dict(evidence.tools),
        target=own[0],
        targets_not_measured=tuple(others),
        machine=this_machine(),
        calibration=_text_entry(corpus.calibration) if corpus.calibration else None,
        evaluation=_text_entry(corpus.evaluation),
        variants=tuple(entries),
        skipped=request.variants.skipped,
        imatrix=FileEntry(path=IMATRIX_NAME, size_bytes=imatrix.size_bytes, sha256=imatrix.sha256) if imatrix else None,
        **folder.facts(),
    )


def _text_entry(text: Text) -> TextEntry:
    return TextEntry(origin=text.origin, sha256=text.file.sha256, tokens=text.chunks * text.chunk_tokens)
