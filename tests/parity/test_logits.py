import struct
from dataclasses import replace

import numpy as np
import pytest

from quantship.core.store import Store
from quantship.engines.llama_cpp.source_logits import blame_mismatch, compare_with_source
from quantship.formats.gguf.logits import compute_reference, measure_fidelity, read_chunks
from quantship.recipe.model import SourceSettings
from quantship.source import transformers_run
from quantship.source.checkpoint import fetch_checkpoint
from quantship.source.safetensors_file import read_tensors
from quantship.source.source import resolve_source
from quantship.stages.blame import ask_source
from tests.support.files import checkpoint_files, write_files


@pytest.mark.parametrize(
    ("second_kld", "unread", "blame"),
    [
        (0.0001, [], "engine"),
        (0.12, [], "conversion"),
        (3.0, [], "conversion"),
        (0.12, ["rope_freqs.weight"], "conversion"),
        (0.0001, ["rope.scaling.factor"], "unknown"),
        (3.0, ["rope_freqs.weight"], "unknown"),
    ],
)
def test_the_blame_is_unknown_if_transformers_ignored_parts_that_could_explain_the_mismatch(second_kld, unread, blame):
    found, reason = blame_mismatch(0.125, second_kld, unread, 0.005)
    assert found == blame
    assert (blame == "unknown") == any(name in reason for name in unread)


def test_too_little_memory_is_detected_before_anything_runs(store, tmp_path, monkeypatch):
    checkpoint = fetch_checkpoint(
        store, resolve_source(str(write_files(tmp_path / "big", checkpoint_files())), SourceSettings())
    )
    monkeypatch.setattr(transformers_run, "total_memory_bytes", lambda: 1 << 20)
    assert ask_source(store, None, checkpoint, ["Hello"], False, 4, False) is None
    assert store.runs == []


@pytest.fixture(scope="module")
def short_text(prepared):
    return replace(prepared[2].evaluation, chunks=2, chunk_tokens=128)


@pytest.fixture(scope="module")
def compare(session, llama, prepared, short_text):
    store, (source, bf16, _) = Store(session.home), prepared
    return lambda checkpoint=source, baseline=bf16: compare_with_source(
        store, llama, checkpoint, baseline, short_text, allow_code=False
    )


@pytest.mark.real
def test_a_sound_conversion_lies_far_inside_the_limit(compare):
    result = compare()
    assert (result.notes, result.fidelity.method, result.fidelity.positions) == ([], "transformers", 126)
    assert 0 < result.fidelity.kld < 0.001


@pytest.mark.real
def test_one_pass_gives_the_same_reference_and_scores_as_two(prepared, llama, short_text, tmp_path):
    bf16, text = prepared[1], replace(short_text, chunk_tokens=32)
    twice, once = Store(tmp_path / "twice"), Store(tmp_path / "once")
    halves = compute_reference(twice, llama, bf16, replace(text, chunks=1, is_scored_whole=False))
    with np.load(halves.file.path) as stored:
        assert read_chunks(once, llama, bf16, text, 1) == (stored["chunks"].tolist(), stored["vocab_size"])
    assert (
        compute_reference(once, llama, bf16, text, halves).file.sha256
        == compute_reference(twice, llama, bf16, text).file.sha256
    )
    shared, separate = (measure_fidelity(store, llama, bf16, halves) for store in (once, twice))
    assert (once.runs[-1].reused, twice.runs[-1].reused) == (True, False)
    assert shared.model_dump() == pytest.approx(separate.model_dump(), abs=1e-5)


@pytest.mark.long
@pytest.mark.real
def test_a_wrong_rope_base_is_blamed_on_the_conversion(compare, patched):
    def key(base):
        return b"rope.freq_base" + struct.pack("<If", 6, base)

    (finding,) = compare(baseline=patched((key(1e5), key(1e4)))).notes
    assert (finding.check, finding.severity, finding.blame) == ("source", "error", "conversion")


@pytest.mark.long
@pytest.mark.real
def test_a_gguf_that_exceeds_the_free_memory_is_not_cross_checked(compare, patched, monkeypatch):
    def key(base):
        return b"rope.freq_base" + struct.pack("<If", 6, base)

    compare()  # stores the source's own run
    monkeypatch.setattr(transformers_run, "free_memory_bytes", lambda: 2e9)
    (finding,) = compare(baseline=patched((key(1e5), key(2e4)))).notes
    assert finding.blame == "unknown"
    assert "did not run. transformers needs about 2.1 GB of memory, and the free memory is 2.0 GB" in finding.message


def copy_of(checkpoint, store, folder, change):
    write_files(folder, {name: (checkpoint.folder / name).read_bytes() for name in checkpoint.sha256})
    change(folder)
    return fetch_checkpoint(store, resolve_source(str(folder), SourceSettings()))


@pytest.mark.long
@pytest.mark.real
def test_a_source_that_predicts_at_chance_is_blamed(compare, prepared, store, tmp_path):
    def zero_the_last_norm(folder):
        norm = read_tensors([folder / "model.safetensors"])["model.norm.weight"]
        np.memmap(norm.path, "u1", "r+", norm.offset, norm.size_bytes).fill(0)

    (finding,) = compare(copy_of(prepared[0], store, tmp_path / "flat", zero_the_last_norm)).notes
    assert (finding.blame, "perplexity 49,152" in finding.message) == ("source", True)


@pytest.mark.real
def test_a_source_that_needs_its_own_code_is_not_run(compare, store, tmp_path):
    files = checkpoint_files(model_type="unheard-of", auto_map={"AutoModelForCausalLM": "modeling.Model"})
    result = compare(
        fetch_checkpoint(store, resolve_source(str(write_files(tmp_path / "own", files)), SourceSettings()))
    )
    assert (result.fidelity, "source.allow_code" in result.notes[0].reason) == (None, True)
    assert result.reference.fidelity.method == "reference"


@pytest.mark.real
def test_the_ask_source_in_transformers(prepared, llama, store):
    (answer,) = ask_source(store, llama, prepared[0], ["What is the capital of France?"], True, 10, False)
    assert "Paris" in answer
