"""How far one variant got, and its entry in the manifest."""

from dataclasses import dataclass
from typing import Any

from quantship.benchmark.speed import Speed
from quantship.errors import BadArtifactError, QuantshipError
from quantship.gate.report import Finding, GateReport, NotRun
from quantship.manifest.model import FileEntry, VariantEntry
from quantship.variant.gguf.artifact import Artifact, read_contents
from quantship.variant.names import BASELINE


@dataclass
class Outcome:
    """Filled in as the steps finish, so that a crash keeps what came before it."""

    name: str
    artifact: Artifact | None = None
    report: GateReport | None = None
    speed: Speed | None = None
    error: QuantshipError | None = None
    not_built_because: str | None = None

    @property
    def passed(self) -> bool:
        return self.report is not None and self.report.passed and self.error is None

    @property
    def file_paths(self) -> list[str]:
        """In the Hub's layout: at the root, or in a folder of their own when split."""
        files = self.artifact.files if self.artifact else ()
        return [f"{self.name}/{file.path.name}" if len(files) > 1 else file.path.name for file in files]

    def entry(self, is_wanted: bool) -> VariantEntry:
        report = self.report or GateReport(findings=(), not_run=(NotRun(check="gate", reason="It was not reached."),))
        is_rejected = self.report is not None and not report.passed
        findings, not_run = list(report.findings), list(report.not_run)
        if cause := (self.error.cause if self.error else self.not_built_because):
            findings.append(Finding(check="build", severity="error", message=cause))
        if not self.speed:
            not_run.append(NotRun(check="benchmark", reason="Only a file that passes every step is timed."))
        released = is_wanted and self.passed
        return VariantEntry(
            name=self.name,
            verdict="pass" if self.passed else "fail",
            status="passed" if self.passed else "error" if self.error else "rejected" if is_rejected else "not built",
            # Where the baseline fails, the source, the converter and the engine are all in question.
            blame=("unknown" if self.name == BASELINE else "quantization") if is_rejected else None,
            findings=tuple(findings),
            not_run=tuple(not_run),
            released=released,
            path=self.file_paths[0] if released else None,
            fidelity=report.fidelity,
            limits=report.limits,
            speed=self.speed,
            transcripts=f"transcripts/{self.name}.jsonl" if report.answers else None,
            **self._file_facts(),
        )

    def _file_facts(self) -> dict[str, Any]:
        if not self.artifact:
            return {}
        files = tuple(
            FileEntry(path=path, size_bytes=file.size_bytes, sha256=file.sha256)
            for path, file in zip(self.file_paths, self.artifact.files, strict=True)
        )
        facts: dict[str, Any] = {"size_bytes": self.artifact.size_bytes, "files": files}
        try:
            contents = read_contents(self.artifact)
        except BadArtifactError:
            return facts  # the gate has reported it
        names = ("parameters", "bits_per_weight", "layer_bits_per_weight", "type_shares")
        return facts | {name: getattr(contents, name) for name in names}
