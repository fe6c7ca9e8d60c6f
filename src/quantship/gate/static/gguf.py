"""The checks that read a GGUF and run no model.

A file is always held against itself. With a `checkpoint` alone, it is our own conversion and is held against the
checkpoint's files too; with a `reference`, which is that conversion, it is held against the reference.
"""

from collections.abc import Iterator

from quantship.errors import BadArtifactError
from quantship.gate.report import WITHOUT_A_SOURCE, Finding, Notes, NotRun, not_run
from quantship.gate.static import hyperparameters, layout, special_tokens, template, tokenizer
from quantship.gate.static.bits import check_bits
from quantship.gate.static.config import against_config
from quantship.gate.static.distances import judge_errors
from quantship.gate.static.imatrix import check_imatrix
from quantship.gate.static.originals import against_originals
from quantship.gate.static.scan import scan_gguf
from quantship.gate.static.source_tokens import read_source_tokens
from quantship.gate.static.vocabulary import Vocabulary
from quantship.gate.static.weights import judge_alone, judge_scales, unread
from quantship.gate.static.wording import CONVERT_AGAIN
from quantship.source.checkpoint import Checkpoint
from quantship.store.step import StoredFile
from quantship.store.store import Store
from quantship.toolchains.llama_cpp import LlamaCpp
from quantship.variant.gguf.artifact import Artifact, Gguf, read_gguf

_NEEDS_SOURCE = ("file", "hyperparameters", "special_tokens", "tokenizer", "chat_template")


def check_header(artifact: Artifact, reference: Artifact | None, checkpoint: Checkpoint | None) -> Notes:
    try:
        gguf = read_gguf(artifact)
    except BadArtifactError as error:
        reason = "The file is damaged."
        rest = [NotRun(check=check, reason=reason) for check in (*_NEEDS_SOURCE, "bits") if check != error.check]
        return [_damage(error), *rest]
    ours, theirs = Vocabulary(gguf), Vocabulary(read_gguf(reference)) if reference else None
    own = list(_alone(ours))
    notes: Notes
    if theirs:
        shared = set(_alone(theirs)) if own else set()
        notes = [_excused(finding) if finding in shared else finding for finding in own]
        notes += _against_reference(ours, theirs, checkpoint)
    elif checkpoint:
        notes = list(_against_checkpoint(ours, checkpoint))
        departs = {note.check for note in notes if isinstance(note, Finding) and note.severity == "error"}
        notes += [finding if finding.check in departs else _inherited(finding) for finding in own]
    else:
        notes = [*own, *not_run(_NEEDS_SOURCE, WITHOUT_A_SOURCE)]
    return [*notes, *check_bits(artifact, gguf, theirs.gguf if theirs else None)]


def check_weights(
    store: Store,
    llama: LlamaCpp,
    artifact: Artifact,
    reference: Artifact | None,
    checkpoint: Checkpoint | None,
    imatrix: StoredFile | None = None,
) -> Notes:
    try:
        gguf = read_gguf(artifact)
    except BadArtifactError as error:
        return [_damage(error), *(NotRun(check=name, reason="The file is damaged.") for name in ("weights", "imatrix"))]
    return [*_weights(store, llama, artifact, gguf, reference, checkpoint), *check_imatrix(gguf, imatrix)]


def _weights(
    store: Store,
    llama: LlamaCpp,
    artifact: Artifact,
    gguf: Gguf,
    reference: Artifact | None,
    checkpoint: Checkpoint | None,
) -> Iterator[Finding | NotRun]:
    scans = scan_gguf(store, llama, artifact, gguf, reference, with_fingerprints=bool(checkpoint and not reference))
    if scans is None:
        yield NotRun(check="weights", reason="This build of llama.cpp has no libggml-base to decode tensors with.")
        return
    yield from unread(gguf, scans)
    yield from judge_scales(gguf, scans)
    if checkpoint and not reference:
        yield from against_originals(store, llama, gguf, scans, checkpoint)
        return
    yield from judge_alone(gguf, scans)
    if reference:
        yield from judge_errors(gguf, scans)
    else:
        yield NotRun(check="weights", reason=WITHOUT_A_SOURCE)


def _alone(vocabulary: Vocabulary) -> Iterator[Finding]:
    yield from layout.alone(vocabulary.gguf)
    yield from hyperparameters.alone(vocabulary.gguf)
    yield from tokenizer.alone(vocabulary)
    yield from special_tokens.alone(vocabulary)


def _against_reference(ours: Vocabulary, theirs: Vocabulary, checkpoint: Checkpoint | None) -> Iterator[Finding]:
    yield from layout.against_reference(ours.gguf, theirs.gguf)
    yield from hyperparameters.against_reference(ours.gguf, theirs.gguf)
    yield from tokenizer.against_reference(ours, theirs)
    source_stops = read_source_tokens(checkpoint).ids("eos", theirs.ids) if checkpoint else set()
    yield from special_tokens.against_reference(ours, theirs, source_stops)
    yield from template.compare(ours.gguf.templates, theirs.gguf.templates)


def _against_checkpoint(ours: Vocabulary, checkpoint: Checkpoint) -> Iterator[Finding | NotRun]:
    source = read_source_tokens(checkpoint)
    yield from against_config(ours.gguf, checkpoint.source.text_config)
    yield from tokenizer.against_source(ours, source)
    yield from special_tokens.against_source(ours, source)
    yield from template.compare(ours.gguf.templates, source.templates)


def _excused(finding: Finding) -> Finding:
    message = f"{finding.message.removesuffix(CONVERT_AGAIN).rstrip()} The source has that too."
    return finding.model_copy(update={"severity": "warning", "message": message})


def _inherited(finding: Finding) -> Finding:
    """An oddity of a conversion that agrees with its checkpoint. A model may have been trained on odd values."""
    if finding.check == special_tokens.CHECK:
        return finding.model_copy(update={"blame": "source"})
    return _excused(finding) if finding.check == hyperparameters.CHECK else finding


def _damage(error: BadArtifactError) -> Finding:
    return Finding(check=error.check, severity="error", message=error.message)
