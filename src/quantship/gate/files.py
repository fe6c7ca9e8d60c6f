"""The static checks on a GGUF's own bytes, the quickest first."""

from quantship.gate import blame
from quantship.gate.report import GateReport, errors_in, not_run, report_of
from quantship.gate.static.gguf import check_header, check_weights
from quantship.source.checkpoint import Checkpoint
from quantship.store.step import StoredFile
from quantship.store.store import Store
from quantship.toolchains.llama_cpp import LlamaCpp
from quantship.variant.gguf.artifact import Artifact


def inspect_gguf(
    store: Store,
    llama: LlamaCpp,
    file: Artifact,
    checkpoint: Checkpoint | None,
    bf16: Artifact | None,
    imatrix: StoredFile | None = None,
    *,
    is_ours: bool = True,
) -> GateReport:
    """With a checkpoint and no `bf16`, the file is that checkpoint's own conversion."""
    has_source = checkpoint is not None
    checkpoint = None if checkpoint and checkpoint.source.is_gguf else checkpoint
    notes = check_header(file, bf16, checkpoint)
    if errors_in(notes):
        notes += not_run(["weights"], "An earlier check failed.")
    else:
        notes += check_weights(store, llama, file, bf16, checkpoint, imatrix)
    return blame.of_the_file(
        report_of(notes), file, is_ours=is_ours, is_baseline=has_source and bf16 is None, has_source=has_source
    )
