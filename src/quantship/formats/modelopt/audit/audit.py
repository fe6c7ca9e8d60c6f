"""The static audit of an NVFP4 or FP8 checkpoint: every tensor is read, and no model is run."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from pydantic import TypeAdapter

from quantship.api.findings import Finding, Notes, NotRun, group_findings
from quantship.core.errors import BadArtifactError, InputError
from quantship.core.locks import lock_one_core
from quantship.core.process import Job
from quantship.core.step import Step
from quantship.core.store import Store
from quantship.core.toolchain import Toolchain
from quantship.formats.modelopt.assemble import list_side_files
from quantship.formats.modelopt.audit.files import check_copied_files, check_third_party_files, compare_in_transformers
from quantship.formats.modelopt.audit.rules import Fault, check_headers
from quantship.formats.modelopt.audit.weights import check_weights_without_source, compare_weights
from quantship.formats.modelopt.export import Export, Headers, read_headers
from quantship.formats.modelopt.toolchain import ModelOpt
from quantship.source.checkpoint import Checkpoint
from quantship.source.files import mtp_files

_FINDINGS = TypeAdapter(list[Finding])
_RESULT = "findings.json"

_NEED_A_SOURCE = ("weights", "hyperparameters", "tokenizer", "special_tokens", "chat_template")

_MORE_TEXT = "pass a longer, more varied text with --calibration."
_ENDINGS = {
    "usual": "To route tokens to them, raise calibration.tokens and modelopt.max_calibration_tokens in the recipe.",
    "complete": "The router chose them only by a narrow margin.",
    "limit": f"Calibration hit its token limit: raise modelopt.max_calibration_tokens in the recipe, and {_MORE_TEXT}",
    "no gain": "The last batch of the model's own text reached no new expert, so the model may never use these.",
    "size": f"The model is too large to write more text on this machine: to reach them, {_MORE_TEXT}",
    "failure": f"transformers cannot sample text from this model: to reach them, {_MORE_TEXT}",
}


def audit(store: Store, modelopt: ModelOpt, export: Export, checkpoint: Checkpoint | None) -> list[Finding]:
    """Audit an export that quantship made. Without a checkpoint, only the rules that need no source apply."""

    def check(job: Job) -> list[Finding]:
        try:
            headers = read_headers(export)
        except BadArtifactError as error:
            return [Finding(check=error.check, severity="error", message=error.message)]
        faults = list(check_headers(headers))
        if checkpoint:
            faults += check_copied_files(export, checkpoint)
            faults += compare_weights(headers, checkpoint, job.activity)
        return _group_faults(faults)

    findings = _run_audit_step(store, export, checkpoint, 5, check)
    # The file mode and expert checks depend on things outside the step's cache key, so their results are not cached.
    findings += _group_faults(_check_file_modes(export))
    return findings + _group_faults(_check_unreached_experts(export, modelopt.settings.allow_unreached_experts))


def audit_third_party(
    store: Store, toolchain: Callable[[], Toolchain], export: Export, checkpoint: Checkpoint | None, allow_code: bool
) -> Notes:
    """Audit a third-party export. Its files must be equivalent to the source's, but need not be identical.

    `toolchain` is called last, and only if everything else passes and the files differ from the source's.
    """

    def check(job: Job) -> list[Finding]:
        try:
            headers = read_headers(export)
            faults = [*check_third_party_files(export, checkpoint), *check_headers(headers)]
        except BadArtifactError as error:
            message = f"{error.message} Download or export it again."
            return [Finding(check=error.check, severity="error", message=message)]
        if checkpoint:
            faults += _compare_third_party_weights(headers, export, checkpoint, job)
        else:
            faults += check_weights_without_source(headers, job.activity)
        return _group_faults(faults)

    findings = _run_audit_step(store, export, checkpoint, ["found", 4], check)
    # Bad file modes are only a warning: they depend on how the folder was copied here, and are not uploaded.
    modes = _group_faults(replace(fault, severity="warning") for fault in _check_file_modes(export))
    notes: Notes = [*findings, *modes]
    if not checkpoint:
        reason = "Nothing was compared with the source, because no source was given."
        return notes + [NotRun(check=name, reason=reason) for name in _NEED_A_SOURCE]
    if failed := [finding.check for finding in findings if finding.severity == "error"]:
        skipped = _NEED_A_SOURCE[0 if "file" in failed else 1 :]
        reason = "This check was skipped because an earlier static check of the checkpoint failed."
        return notes + [NotRun(check=name, reason=reason) for name in skipped if name not in failed]
    faults, compared = compare_in_transformers(store, toolchain, export, checkpoint, allow_code)
    return [*notes, *_group_faults(faults), *compared]


def _run_audit_step(
    store: Store, export: Export, checkpoint: Checkpoint | None, method: object, check: Callable[[Job], list[Finding]]
) -> list[Finding]:
    def run(job: Job) -> None:
        (job.folder / _RESULT).write_bytes(_FINDINGS.dump_json(check(job)))

    inputs = {"export": export.digest, "source": checkpoint and checkpoint.digest, "method": method}
    output = store.run(Step("audit", export.model, export.variant, inputs, lock_one_core), run)
    return _FINDINGS.validate_json(output.files[_RESULT].path.read_bytes())


def _compare_third_party_weights(headers: Headers, export: Export, checkpoint: Checkpoint, job: Job) -> list[Fault]:
    unneeded = set(list_side_files(checkpoint)) - {*export.files, *mtp_files(checkpoint.sha256)}
    hashes = {name: sha for name, sha in checkpoint.sha256.items() if name not in unneeded}
    try:
        return list(compare_weights(headers, replace(checkpoint, sha256=hashes), job.activity, may_be_recast=True))
    except BadArtifactError as error:
        raise InputError(f"The source cannot be read: {error.message}", "Download or copy it again.") from error


def _check_file_modes(export: Export) -> Iterator[Fault]:
    for name in export.files:
        path = export.folder / name
        if path.is_file() and path.stat().st_mode & 0o044 != 0o044:
            next_step = "Run chmod 644 on these files, since an engine in a container runs as another user."
            yield Fault("file_modes", "Files that only their owner can read", name, next_step)


def _check_unreached_experts(export: Export, are_allowed: bool) -> Iterator[Fault]:
    if not (calibration := export.calibration):
        return
    for expert in calibration.uncalibrated_experts:
        problem = "Experts whose input scale is arbitrary, because no calibration token reached their layer"
        next_step = "Add the layer to modelopt.exclude, or set modelopt.allow_unreached_experts if it is never used."
        yield Fault("experts", problem, expert, next_step, "warning" if are_allowed else "error")
    uncalibrated = set(calibration.uncalibrated_experts)
    forced = [expert for expert in calibration.unreached_experts if expert not in uncalibrated]
    problem = (
        f"{len(forced):,} of {calibration.experts:,} experts saw none of {calibration.tokens:,} calibration tokens"
    )
    remedy = "A sample of their layer's tokens was run through them, so the input scales cover them."
    for expert in forced:
        yield Fault("experts", problem, expert, f"{remedy} {_ENDINGS[calibration.ending]}", "warning")


def _group_faults(faults: Iterable[Fault]) -> list[Finding]:
    """Make one finding for each kind of fault, however many tensors have it."""
    subjects: dict[Fault, list[str]] = defaultdict(list)
    for fault in faults:
        subjects[replace(fault, subject="")].append(fault.subject)
    return [
        finding
        for kind, names in subjects.items()
        for finding in group_findings(kind.check, kind.problem, names, kind.next_step, kind.severity)
    ]
