"""Finds a model's previous release, and reads the results that the regression checks compare with."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from quantship.api.findings import Answer, Session, has_transformers_reference
from quantship.api.manifest import MANIFEST_NAME, Manifest, RunEntry, VariantEntry
from quantship.api.source_entry import SourceEntry
from quantship.api.speed import Speed
from quantship.api.stages import PreviousResult
from quantship.core.errors import InputError
from quantship.core.machine import APPLE_SILICON, CPU, this_machine
from quantship.corpus.text import Text
from quantship.manifest.local import read_manifest
from quantship.manifest.runs import has_source_as_baseline
from quantship.recipe.gate import GateSettings
from quantship.recipe.variants import BASELINE
from quantship.source.checkpoint import Checkpoint
from quantship.stages.speed.limits import PreviousSpeed

_LINE: TypeAdapter[Answer | Session] = TypeAdapter(Answer | Session)
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "tekken.json")


def find_manifests(folder: Path) -> list[Path]:
    """List the manifests of one release, given as its parent folder, one of its folders, or a manifest."""
    if folder.is_file():
        return [folder]
    paths = [*folder.glob(MANIFEST_NAME), *sorted(folder.glob(f"*/{MANIFEST_NAME}"))]
    if not paths:
        raise InputError(
            f"The recipe's gate.previous names {folder}, which holds no {MANIFEST_NAME}.",
            "Set gate.previous to a release folder. Paths in a recipe are relative to the recipe's folder.",
        )
    return paths


def list_manifests_latest_first(home: Path, model: str) -> list[Path]:
    paths = (home / "releases" / model).glob(f"*/*/{MANIFEST_NAME}")
    return sorted(paths, key=lambda path: path.stat().st_mtime_ns, reverse=True)


@dataclass(frozen=True)
class History:
    """A model's earlier results. Releases of identical bytes are skipped, so a rerun is not compared with itself."""

    home: Path
    checkpoint: Checkpoint
    text: Text
    settings: GateSettings
    earlier: Sequence[Path] | None = None
    """The manifests to search, latest first. By default, those in `home`."""

    def find_baseline(self, engine: str, profile: str) -> PreviousResult | None:
        weights = _list_weight_hashes(self.checkpoint)
        return self._find(BASELINE, engine, profile, lambda manifest, _: weights <= set(manifest.model_files.values()))

    def find_variant(self, name: str, engine: str, profile: str, hashes: Collection[str]) -> PreviousResult | None:
        return self._find(name, engine, profile, lambda _, entry: set(hashes) == _list_hashes(entry))

    def find_speed(self, variant: str, key: tuple[str, str, str], speed: Speed) -> PreviousSpeed | None:
        """Return the variant's speed in the previous release on the same hardware, target and engine.

        Releases of identical files are included, since an engine can get slower. Only `speed` itself is skipped.
        """
        (_, target, _), machine = key, this_machine()
        for folder, manifest in self._read_releases():
            entries = (entry for entry in manifest.variants if entry.name == variant and entry.verdict == "pass")
            for other in (other for entry in entries for other in entry.runs if other.key == key):
                theirs = manifest.machine_of(other)
                is_alike = (target == CPU or theirs.gpus[:1] == machine.gpus[:1]) and (
                    target not in (CPU, APPLE_SILICON) or (theirs.cpu, theirs.cores) == (machine.cpu, machine.cores)
                )
                if is_alike and other.speed and not other.speed.other_load and _are_comparable(other.speed, speed):
                    return PreviousSpeed(folder.parent.name, other.speed)
        return None

    def _find(
        self, name: str, engine: str, profile: str, is_same: Callable[[Manifest, VariantEntry], bool]
    ) -> PreviousResult | None:
        is_named = isinstance(self.settings.previous, Path)
        for folder, manifest in self._read_releases():
            entry = next((entry for entry in manifest.variants if entry.name == name), None)
            if not entry or entry.verdict == "fail" or (not is_named and is_same(manifest, entry)):
                continue
            runs = (run for run in entry.runs if run.engine == engine)
            run = min(runs, key=lambda each: each.profile.name != profile, default=None)
            if run and run.fidelity:
                is_alike = self._has_same_text_and_tokenizer(manifest) and run.fidelity.positions == self.text.positions
                if name != BASELINE and not has_source_as_baseline(run):
                    is_alike &= manifest.provenance(run.release).reference == self.settings.reference
                transcripts = self._read_transcripts(folder, manifest, run.transcripts)
                closest = _find_closest_run(manifest, run) if name == BASELINE else None
                stand_ins = self._read_transcripts(folder, manifest, closest.transcripts) if closest else ()
                fidelity = (run.file_fidelity or run.fidelity) if is_alike else None
                in_transformers = has_transformers_reference(run.findings)
                return PreviousResult(folder.parent.name, fidelity, transcripts, stand_ins, in_transformers)
        return None

    def _read_releases(self) -> Iterator[tuple[Path, Manifest]]:
        previous, own = self.settings.previous, SourceEntry.of_checkpoint(self.checkpoint)
        if isinstance(previous, Path):
            yield from ((path.parent, read_manifest(path)) for path in find_manifests(previous))
        if previous != "auto":
            return
        for path in list_manifests_latest_first(self.home, own.name) if self.earlier is None else self.earlier:
            with suppress(InputError):  # a later version of quantship may have written it
                manifest = read_manifest(path)
                is_other_model = own.repo and manifest.source.repo and own.repo != manifest.source.repo
                if any(entry.released for entry in manifest.variants) and not is_other_model:
                    yield path.parent, manifest

    def _has_same_text_and_tokenizer(self, manifest: Manifest) -> bool:
        text, hashes = self.text, _list_vocabulary(SourceEntry.of_checkpoint(self.checkpoint))
        theirs = manifest.evaluation
        is_same_text = theirs.sha256 == text.file.sha256 and theirs.tokens == text.chunks * text.chunk_tokens
        return is_same_text and all(
            hashes.get(name, sha) == sha for name, sha in _list_vocabulary(manifest.source).items()
        )

    def _read_transcripts(self, folder: Path, manifest: Manifest, path: str | None) -> tuple[Answer | Session, ...]:
        """Read an earlier run's transcripts, unless its gate.answer_tokens differs: longer answers loop more often."""
        if not path or manifest.recipe.get("gate", {}).get("answer_tokens") != self.settings.answer_tokens:
            return ()
        try:
            return tuple(map(_LINE.validate_json, (folder / path).read_bytes().splitlines()))
        except (OSError, ValidationError):
            return ()


def _find_closest_run(manifest: Manifest, baseline: RunEntry) -> RunEntry | None:
    """Of the quants' passing runs with the baseline's engine and profile, return the one with the lowest KLD."""
    runs = (run for entry in manifest.variants if entry.name != BASELINE for run in entry.runs)
    alike = (run for run in runs if run.key == baseline.key and run.verdict == "pass")
    return min(alike, key=lambda run: run.fidelity.kld if run.fidelity else math.inf, default=None)


def _are_comparable(theirs: Speed, own: Speed) -> bool:
    setups = {(speed.prompt_tokens, speed.output_tokens, max(speed.gpu_count, 1)) for speed in (theirs, own)}
    return len(setups) == 1 and theirs.decode_tokens_per_s != own.decode_tokens_per_s


def _list_hashes(entry: VariantEntry) -> set[str]:
    return {file.sha256 for file in entry.files}


def _list_weight_hashes(checkpoint: Checkpoint) -> set[str]:
    own = {file.sha256 for file in checkpoint.as_given.weight_files}
    return own | _list_weight_hashes(checkpoint.base) if checkpoint.base else own


def _list_vocabulary(source: SourceEntry) -> dict[str, str]:
    """Return the hashes of the tokenizer's files. An adapter without any has its base model's."""
    files = (file for entry in reversed(source.with_merged_bases()) for file in entry.files)
    return {file.path: file.sha256 for file in files if file.path in _VOCABULARY_FILES}
