"""The gate, where the unquantized model is not served."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from quantship.api.fidelity import Reference
from quantship.api.findings import Fidelity, has_transformers_reference
from quantship.api.stages import Baseline, Origin, Trial
from quantship.core.step import StoredFile
from quantship.pipeline.outcome import Outcome
from quantship.pipeline.plan import Engines
from quantship.pipeline.unserved import converts_only_for_proxies, explain_unserved, list_stand_ins
from quantship.recipe.gate import GateSettings
from quantship.source.scripts import divergence
from quantship.source.transformers_run import CannotRunError
from quantship.stages.fidelity import prompt_logprobs, source_reference
from quantship.stages.fidelity.served import Outputs, Prompts, Served, ServedFidelityStage
from quantship.stages.fidelity.stage import FidelityStage, SourceStage
from quantship.stages.gate import Gate
from tests.stages.test_gate import TEXT, FileServer, MinimalServer, make_gate

ORIGIN = Origin(SimpleNamespace(name="model"), lambda: None, allow_code=False)
CHUNKS = np.random.default_rng(0).integers(300, size=(2, 9))
LOGITS = 4 * np.random.default_rng(1).standard_normal((300, 300), np.float32)
"""A bigram model: row i follows the token i."""
PROXIED = Engines("h100", ("llama.cpp", "vllm"), ("llama.cpp",))


class BigramServer(MinimalServer):
    """Gives prompt logprobs as vLLM does."""

    has_prompt_logprobs = True

    def __init__(self, logits):
        super().__init__(str(logits.sum()), "NVFP4")
        self.log_p = divergence.log_softmax(logits)

    def post(self, route, body):
        rows = [None]
        for before, token in zip(body["prompt"], body["prompt"][1:], strict=False):
            listed = [*np.argsort(-self.log_p[before])[:20], token]
            rows.append({str(each): {"logprob": float(self.log_p[before, each])} for each in listed})
        return {"choices": [{"prompt_logprobs": rows}]}


@pytest.fixture
def gate_export(store, tmp_path, monkeypatch):
    """Gate a server whose baseline ran in another engine. `outcome` is what transformers gives, or its error."""
    rows = divergence.compress(LOGITS[CHUNKS[:, :-1].ravel()], CHUNKS[:, 1:].ravel(), np.random.default_rng(0))
    np.savez(path := tmp_path / "reference.npz", chunks=CHUNKS, **rows)
    output = SimpleNamespace(files={"reference.npz": StoredFile(path, 0, "source")})
    text = SimpleNamespace(file=output.files["reference.npz"], chunks=2, chunk_tokens=9, first_scored=0, inputs=[])
    monkeypatch.setattr(prompt_logprobs, "_open_client", lambda job, server, needs: nullcontext(server))

    def run(logits, error=None, **settings):
        def run_source(*_, **__):
            if error:
                raise error
            return output, {"is_finite": True, "positions": 16, "perplexity": 20}

        monkeypatch.setattr(source_reference, "run_in_transformers", run_source)
        other, served = FileServer(None, "BF16"), Served(Prompts(greedy={}), Outputs(answers={}, deep=()))
        other.engine = "other"
        baseline = Baseline(other, None, {ServedFidelityStage.name: served})
        gate = Gate(store, GateSettings(**settings), ORIGIN, [FidelityStage(), SourceStage(), ServedFidelityStage()])
        return gate.variant(Trial("NVFP4", BigramServer(logits), 4.5, source_text=text), baseline)

    return run


def test_an_engine_without_the_source_is_scored_against_transformers(gate_export):
    report = gate_export(LOGITS)
    assert (report.passed, report.fidelity.positions, report.fidelity.top_token_agreement) == (True, 16, 1)
    assert report.fidelity.kld == pytest.approx(0, abs=1e-5)
    assert [(finding.check, finding.severity) for finding in report.findings] == [("reference", "info")]
    assert has_transformers_reference(report.findings)
    # The other engine's answers are no reference for this one's tokens.
    assert {note.check for note in report.not_run} == {"greedy_agreement", "long_context"}


def test_other_logits_than_the_sources_are_rejected(gate_export):
    report = gate_export(LOGITS[::-1])
    assert (report.passed, report.fidelity.kld > 1.5) == (False, True)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"error": CannotRunError("It needs 9 GB.")}, "9 GB"), ({"transformers": False}, "gate.transformers")],
)
def test_without_transformers_the_score_is_listed_as_not_run(gate_export, options, reason):
    report = gate_export(LOGITS, **options)
    assert (report.fidelity, reason in report.not_run[0].reason) == (None, True)


def test_an_unserved_baseline_is_compared_with_the_source_and_never_started(store):
    gate, server = replace(make_gate(store, "standard"), origin=ORIGIN), FileServer(None, "BF16")
    report, baseline = gate.baseline(Trial("BF16", server, why_unserved="Too large."), TEXT)
    assert (report.passed, server.events, isinstance(baseline.reference, Reference)) == (True, ["pass"], True)
    assert report.source_fidelity == Fidelity.of_the_reference(100, 20)
    assert {"load", "answers", "long_context"} < {note.check for note in report.not_run if note.reason == "Too large."}


def test_only_a_baseline_that_is_not_released_goes_unserved():
    server, settings = FileServer(None, "BF16"), GateSettings()
    assert explain_unserved(Trial("BF16", server, is_released=False), settings) is None
    server.exceeds_memory = lambda needs: True
    assert "exceeds" in explain_unserved(Trial("BF16", server, is_released=False), settings)
    assert explain_unserved(Trial("BF16", server), settings) is None


def test_a_release_does_without_a_conversion_only_if_every_variant_has_another_engine():
    assert converts_only_for_proxies(PROXIED, ["NVFP4", "FP8"])
    assert not any(converts_only_for_proxies(PROXIED, ["NVFP4", name]) for name in ("Q4_K_M", "BF16", "NVFP4_GGUF"))
    assert not converts_only_for_proxies(replace(PROXIED, used=("llama.cpp",)), ["NVFP4"])


def test_transformers_stands_in_for_the_baseline_only_if_there_is_no_other():
    assert [engine.name for engine in list_stand_ins(PROXIED, Outcome("BF16"))] == ["vllm"]
    assert list_stand_ins(PROXIED, Outcome("BF16", artifact=object())) == []
    assert list_stand_ins(PROXIED, Outcome("BF16", not_built_because="The conversion failed.")) == []
    assert list_stand_ins(replace(PROXIED, baselines=PROXIED.used), Outcome("BF16")) == []
