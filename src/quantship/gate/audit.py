"""The static audit of an NVFP4 or FP8 checkpoint: every tensor is read, and no model is run."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from pydantic import TypeAdapter

from quantship.errors import BadArtifactError
from quantship.gate.audit_declaration import declaration_faults
from quantship.gate.audit_parity import parity_faults
from quantship.gate.audit_rules import Fault, export_faults
from quantship.gate.audit_weights import weight_faults
from quantship.gate.report import Finding
from quantship.process import Job
from quantship.source.checkpoint import Checkpoint
from quantship.store.step import Step
from quantship.store.store import Store
from quantship.toolchains.modelopt import ModelOpt
from quantship.variant.modelopt.contents import read_headers
from quantship.variant.modelopt.export import Export

_FINDINGS = TypeAdapter(list[Finding])
_RESULT = "findings.json"
_NAMES_SHOWN = 3


def audit(store: Store, modelopt: ModelOpt, export: Export, checkpoint: Checkpoint | None) -> list[Finding]:
    """Without a checkpoint, only the rules that need no source apply."""

    def run(job: Job) -> None:
        try:
            headers = read_headers(export)
        except BadArtifactError as error:
            findings = [Finding(check=error.check, severity="error", message=error.message)]
        else:
            faults = [*export_faults(headers), *declaration_faults(headers)]
            if checkpoint:
                faults += [*parity_faults(export, checkpoint), *weight_faults(headers, checkpoint, job.activity)]
            findings = _grouped(faults)
        (job.folder / _RESULT).write_bytes(_FINDINGS.dump_json(findings))

    inputs = {"export": export.digest, "source": checkpoint and checkpoint.digest, "method": 2}
    output = store.run(Step("audit", export.model, export.variant, inputs), run)
    # No hash covers these two.
    unstored = [*_file_modes(export), *_unreached_experts(export, modelopt.settings.allow_unreached_experts)]
    return _FINDINGS.validate_json(output.files[_RESULT].path.read_bytes()) + _grouped(unstored)


def _file_modes(export: Export) -> Iterator[Fault]:
    for name in export.files:
        path = export.folder / name
        if path.is_file() and path.stat().st_mode & 0o044 != 0o044:
            next_step = "An engine in a container runs as another user: chmod them to 644."
            yield Fault("file_modes", "Files that only their owner can read", name, next_step)


def _unreached_experts(export: Export, are_allowed: bool) -> Iterator[Fault]:
    if not (calibration := export.calibration):
        return
    problem = f"Experts that none of {calibration.tokens:,} calibration tokens reached"
    if calibration.text_ends_before_cap:
        advice = "The text ended there: give a longer and more varied one with --calibration"
    else:
        advice = "Calibration met its cap: raise modelopt.max_calibration_tokens, give more varied text"
    next_step = (
        f"{advice}, or set modelopt.scheme to W4A16. "
        "For experts that the model never uses, set modelopt.allow_unreached_experts."
    )
    for expert in calibration.unreached_experts:
        fault = Fault("experts", problem, expert, next_step)
        allowed = replace(fault, next_step="They take the input scale of their layer's others.", severity="warning")
        yield allowed if are_allowed else fault


def _grouped(faults: Iterable[Fault]) -> list[Finding]:
    """One finding for each kind of fault, however many tensors have it."""
    subjects: dict[Fault, list[str]] = defaultdict(list)
    for fault in faults:
        subjects[replace(fault, subject="")].append(fault.subject)
    findings = []
    for kind, names in subjects.items():
        rest = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
        message = f"{kind.problem}: {', '.join(names[:_NAMES_SHOWN])}{rest}. {kind.next_step}".strip()
        findings.append(Finding(check=kind.check, severity=kind.severity, message=message))
    return findings
