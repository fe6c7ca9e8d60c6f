"""How far one variant got on one engine with one profile, and its entry in the manifest."""

from dataclasses import dataclass

from quantship.benchmark.speed import Speed
from quantship.engine.server import run_label
from quantship.gate.report import Finding, GateReport, NotRun, first_stage
from quantship.manifest.failure import Failure
from quantship.manifest.model import FileEntry, RunEntry, SourceEntry
from quantship.profile.profile import EngineName, Profile
from quantship.source.checkpoint import Checkpoint
from quantship.source.hub import HubRepo
from quantship.store.step import label_of
from quantship.target.catalog import CPU
from quantship.target.machine import Machine

NOT_REACHED = GateReport(findings=(), not_run=(NotRun(check="gate", reason="It was not reached."),))
NOT_TIMED = NotRun(check="benchmark", reason="Only a file that has answered and passed is timed.")


@dataclass
class Run:
    """Filled in as the steps finish, so that a crash keeps what came before it."""

    variant: str
    engine: EngineName
    engine_version: str
    target: str
    profile: Profile
    draft: SourceEntry | None = None
    report: GateReport | None = None
    speed: Speed | None = None
    error: Failure | None = None
    machine: Machine | None = None
    """Where that is another than the one that built the files."""

    @property
    def passed(self) -> bool:
        return self.report is not None and self.report.passed and self.error is None

    @property
    def is_rejected(self) -> bool:
        return self.report is not None and not self.report.passed

    @property
    def transcripts(self) -> str | None:
        # With the target, since a repo can hold the runs of several.
        target = "" if self.target == CPU else f"-{self.target}"
        name = run_label(label_of(self.variant), self.engine, self.profile.name).replace(" ", "-") + target
        return f"transcripts/{name}.jsonl" if self.report and self.report.transcripts else None

    def entry(self) -> RunEntry:
        report = self.report or NOT_REACHED
        crash = [Finding(check="build", severity="error", message=self.error.cause)] if self.error else []
        return RunEntry(
            engine=self.engine,
            engine_version=self.engine_version,
            target=self.target,
            profile=self.profile.public(),
            names_local_files=self.profile.public() != self.profile,
            draft=self.draft,
            verdict="pass" if self.passed else "fail",
            status="passed" if self.passed else "error" if self.error else "rejected",
            blame=first_stage(report.findings),
            rates=report.rates,
            source_fidelity=report.source_fidelity,
            findings=(*report.findings, *crash),
            not_run=(*report.not_run, *(() if self.speed else (NOT_TIMED,))),
            kernels=report.kernels,
            fidelity=report.fidelity,
            limits=report.limits,
            speed=self.speed,
            transcripts=self.transcripts,
            machine=self.machine,
        )


def source_entry(checkpoint: Checkpoint) -> SourceEntry:
    source, hashes = checkpoint.as_given.source, checkpoint.as_given.sha256
    files = tuple(FileEntry(path=name, size_bytes=source.files[name], sha256=sha) for name, sha in hashes.items())
    if isinstance(repo := source.location, HubRepo):
        return SourceEntry(name=source.name, repo=repo.id, commit=repo.commit, folder=repo.folder, files=files)
    return SourceEntry(name=source.name, repo=None, commit=None, files=files)
