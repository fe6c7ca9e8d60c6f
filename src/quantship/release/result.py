"""The result of a release: its manifest, its folders, and the outcome of publishing to each repo."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from quantship.api.findings import errors_in
from quantship.api.manifest import MANIFEST_NAME, REPORT_NAME, Manifest
from quantship.core.errors import ExitStatus, QuantshipError
from quantship.core.models import Frozen
from quantship.core.step import StepRun
from quantship.pipeline.decide import describe_error


class PublishResult(Frozen):
    """The outcome of publishing to one repo, or of withdrawing from it."""

    repo: str
    status: Literal["committed", "unchanged", "proposed", "held back"]
    url: str | None = None
    commit: str | None = None
    tag: str | None = None
    variants: tuple[str, ...] = ()
    """The variants in the repo, or in the pull request."""
    removed: tuple[str, ...] = ()
    reason: str | None = None
    """Why nothing was published, if the status is `held back`."""
    manifest: Manifest | None = Field(default=None, exclude=True)


@dataclass(frozen=True)
class Release:
    manifest: Manifest
    """The combined manifest of all variants. It lists only the first folder's `files`."""
    folders: tuple[Path, ...]
    """The release folders: one for each Hub repo, with that repo's layout."""
    paths: dict[str, Path]
    """The path of each built variant: in its release folder, or in the store if it was not released."""
    errors: dict[str, QuantshipError]
    """The errors, keyed by the variant or step that failed."""
    steps: tuple[StepRun, ...]
    mlflow_run_id: str | None = None
    """The MLflow parent run's id, or None until MLflow has accepted the release."""
    publish_results: tuple[PublishResult, ...] = ()
    offloaded: dict[str, str] = field(default_factory=dict)
    """The variants whose weights low-disk mode has deleted here, and the repo that each went to."""

    @property
    def folder(self) -> Path:
        return self.folders[0]

    @property
    def exit_status(self) -> ExitStatus:
        if self.errors:
            return max(error.exit_status for error in self.errors.values())
        if self.manifest.verdict == "pass" and not self.held_back:
            return ExitStatus.PASSED
        return ExitStatus.REJECTED

    @property
    def held_back(self) -> list[str]:
        """Each repo that nothing was published to, with the reason."""
        return [f"{result.repo}: {result.reason}" for result in self.publish_results if result.status == "held back"]

    def document(self) -> dict[str, Any]:
        """Return the document that `quantship release --json` prints."""
        document = self.manifest.model_dump(mode="json")
        for variant in document["variants"]:
            variant["path"] = str(self.paths[variant["name"]]) if variant["name"] in self.paths else None
            variant["offloaded_to"] = self.offloaded.get(variant["name"])
            variant.setdefault("evals", [])
            for holder in (variant, *variant["runs"]):
                if holder["transcripts"] and variant["folder"] != self.folder.name:
                    holder["transcripts"] = f"../{variant['folder']}/{holder['transcripts']}"
        return document | {
            "path": str(self.folder),
            "folders": list(map(str, self.folders)),
            "manifest": str(self.folder / MANIFEST_NAME),
            "report": str(self.folder / REPORT_NAME),
            "published": [result.model_dump(mode="json") for result in self.publish_results],
            "mlflow_run_id": self.mlflow_run_id,
            "errors": [{"step": step, "message": str(error)} for step, error in self.errors.items()],
            "steps": [run.model_dump() for run in self.steps],
        }


class ReleaseFailedError(Exception):
    """Raised to fail the flow run when any part of a release did not pass. `release` holds the result."""

    def __init__(self, release: Release) -> None:
        super().__init__(release)
        self.release = release

    def __str__(self) -> str:
        release, sentences = self.release, []
        for entry in release.manifest.variants:
            if entry.status in ("rejected", "error") and (errors := errors_in(entry.findings)):
                sentences.append(describe_error(entry.name, errors[0]))
        if unbuilt := [entry.name for entry in release.manifest.variants if entry.status == "not built"]:
            sentences.append(f"Not built: {', '.join(unbuilt)}.")
        names = {entry.name for entry in release.manifest.variants}
        sentences += [str(error) for step, error in release.errors.items() if step not in names]
        return " ".join([*sentences, *release.held_back])
