"""Assembles the release folder. Only a file that passed gets in, and a folder is never seen half made."""

import hashlib
import importlib.metadata
from collections.abc import Mapping, Sequence
from pathlib import Path

from quantship.corpus.text import Corpus, Text
from quantship.files import link_or_copy, locked, remove_tree, sha256_json
from quantship.manifest.model import MANIFEST_NAME, FileEntry, Manifest, SourceEntry, TextEntry
from quantship.manifest.outcome import Outcome
from quantship.manifest.release import Release
from quantship.plan.request import Request
from quantship.source.checkpoint import Checkpoint
from quantship.source.hub import HubRepo
from quantship.source.selection import LICENCE_PATTERNS, matching
from quantship.store.step import StoredFile
from quantship.store.store import Store
from quantship.toolchains.llama_cpp import LlamaCpp
from quantship.variant.gguf.imatrix import IMATRIX_NAME


def assemble(
    store: Store,
    request: Request,
    llama: LlamaCpp,
    checkpoint: Checkpoint,
    corpus: Corpus,
    imatrix: StoredFile | None,
    outcomes: Sequence[Outcome],
) -> Release:
    entries = [outcome.entry(is_wanted=outcome.name in request.variants.names) for outcome in outcomes]
    stored: dict[str, StoredFile] = {}
    written: dict[str, bytes] = {}
    paths: dict[str, Path] = {}
    projector = None
    for outcome, entry in zip(outcomes, entries, strict=True):
        if outcome.artifact:
            paths[entry.name] = Path(entry.path or outcome.artifact.path)
        if outcome.artifact and entry.released:
            stored |= zip(outcome.file_paths, outcome.artifact.files, strict=True)
            projector = outcome.artifact.projector
        if outcome.report and entry.transcripts:
            written[entry.transcripts] = "".join(f"{a.model_dump_json()}\n" for a in outcome.report.answers).encode()
    if projector:
        stored[projector.path.name] = projector
    # The user's own matrix holds the path of their text.
    if stored and imatrix and corpus.calibration:
        stored[IMATRIX_NAME] = imatrix
    written |= {name: (checkpoint.folder / name).read_bytes() for name in matching(checkpoint.sha256, LICENCE_PATTERNS)}

    manifest = Manifest(
        verdict="pass" if all(outcome.passed for outcome in outcomes) else "fail",
        blame=next((entry.blame for entry in entries if entry.blame), None),
        source=_source_entry(checkpoint),
        recipe=request.recipe.public(),
        tools={"quantship": importlib.metadata.version("quantship"), **llama.versions()},
        target=llama.target,
        machine=llama.machine,
        calibration=_text_entry(corpus.calibration) if corpus.calibration else None,
        evaluation=_text_entry(corpus.evaluation),
        variants=tuple(entries),
        skipped=request.variants.skipped,
        projector=projector.path.name if projector else None,
        imatrix=FileEntry(path=IMATRIX_NAME, size_bytes=imatrix.size_bytes, sha256=imatrix.sha256) if imatrix else None,
        files=_file_entries(stored, written),
    )
    written[MANIFEST_NAME] = f"{manifest.model_dump_json(indent=2)}\n".encode()
    folder = store.home / "releases" / checkpoint.name / release_id(manifest) / f"{checkpoint.name}-GGUF"
    _fill(folder, stored, written)
    return Release(
        manifest=manifest,
        folder=folder,
        paths={name: folder / path for name, path in paths.items()},
        errors={outcome.name: outcome.error for outcome in outcomes if outcome.error},
        steps=tuple(store.runs),
    )


def release_id(manifest: Manifest) -> str:
    """A rerun that changes nothing is the same release; any other leaves the earlier ones alone."""
    return sha256_json(manifest.model_dump(mode="json"))[:12]


def _source_entry(checkpoint: Checkpoint) -> SourceEntry:
    source = checkpoint.source
    repo = source.location if isinstance(source.location, HubRepo) else None
    files = (FileEntry(path=name, size_bytes=source.files[name], sha256=sha) for name, sha in checkpoint.sha256.items())
    return SourceEntry(
        name=source.name, repo=repo.id if repo else None, commit=repo.commit if repo else None, files=tuple(files)
    )


def _text_entry(text: Text) -> TextEntry:
    return TextEntry(origin=text.origin, sha256=text.file.sha256, tokens=text.chunks * text.chunk_tokens)


def _file_entries(stored: Mapping[str, StoredFile], written: Mapping[str, bytes]) -> tuple[FileEntry, ...]:
    facts = {path: (file.size_bytes, file.sha256) for path, file in stored.items()}
    facts |= {path: (len(data), hashlib.sha256(data).hexdigest()) for path, data in written.items()}
    return tuple(FileEntry(path=path, size_bytes=size, sha256=sha) for path, (size, sha) in sorted(facts.items()))


def _fill(folder: Path, stored: Mapping[str, StoredFile], written: Mapping[str, bytes]) -> None:
    """A folder that exists is mended in place, so that what a user has put in it stays."""
    releases = folder.parent.parent
    with locked(releases, "finish its release folder"):
        staging = releases / ".partial"
        remove_tree(staging)
        for path, file in stored.items():
            if not ((folder / path).exists() and (folder / path).samefile(file.path)):
                link_or_copy(file.path, staging / path)
        for path, data in written.items():
            (staging / path).parent.mkdir(parents=True, exist_ok=True)
            (staging / path).write_bytes(data)
        if folder.exists():
            for staged in list(filter(Path.is_file, staging.rglob("*"))):
                destination = folder / staged.relative_to(staging)
                destination.parent.mkdir(exist_ok=True)
                staged.replace(destination)
            remove_tree(staging)
        else:
            folder.parent.mkdir(exist_ok=True)
            staging.rename(folder)
