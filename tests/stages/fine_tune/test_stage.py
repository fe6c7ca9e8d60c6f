"""The verdicts on a fine-tune and its variants, from models whose predictions are given."""

from types import SimpleNamespace

import numpy as np
import pytest

from quantship.api.findings import errors_in, unmet_checks
from quantship.api.fine_tune import PredictsTopTokens, Window
from quantship.api.stages import Origin, Trial
from quantship.core.errors import BadArtifactError, InputError
from quantship.recipe.gate import GateSettings
from quantship.recipe.model import Recipe
from quantship.serving.server import Traits
from quantship.stages.fine_tune import shifts, text
from quantship.stages.fine_tune.stage import FineTuneStage
from quantship.stages.gate import Gate
from tests.stages.test_gate import FileServer, MinimalServer
from tests.support.small_model import small_checkpoint, small_tensors

VOCABULARY, FACTS = 16, range(20, 30)
WINDOW = Window(tuple(number % 10 for number in range(200)), tuple(range(200)))


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)


LOGITS = np.random.default_rng(0).normal(0, 1.5, (200, VOCABULARY))
BASE = softmax(LOGITS)
TUNED = BASE.copy()
TUNED[FACTS] = 0.1 * BASE[FACTS] + 0.9 * np.eye(VOCABULARY)[BASE[FACTS].argmin(axis=1)]


def quantized(model, noise, seed=1):
    return softmax(np.log(model) + np.random.default_rng(seed).normal(0, noise, model.shape))


class Model(FileServer, PredictsTopTokens):
    has_logits = True

    def __init__(self, variant, probabilities):
        super().__init__(None, variant)
        self.probabilities, self.read = probabilities, []

    def predict_top_tokens(self, store, windows):
        if isinstance(self.probabilities, Exception):
            raise self.probabilities
        self.read += windows
        return [dict(enumerate(self.probabilities[at])) for window in windows for at in window.positions]


@pytest.fixture
def run(store, tmp_path, monkeypatch):
    """Gate a baseline and a variant. Return the two reports."""
    monkeypatch.setattr(text, "cut_windows", lambda *_: [WINDOW])

    def gate(variant, tuned=TUNED, base=BASE, *, is_same=False, is_ours=True, base_files=None, **settings):
        weights = {name: values + (0 if is_same else 0.01) for name, values in small_tensors().items()}
        source = small_checkpoint(store, tmp_path / "tuned", weights)
        original = small_checkpoint(store, tmp_path / "base", **(base_files or {}))
        model = SimpleNamespace(
            recipe=Recipe(),
            checkpoint=original,
            pair_weight_files=lambda: (source.weight_files, original.weight_files),
            make_server=lambda _: Model("BF16", base),
        )
        origin = Origin(source, None, False, None if base is None else model)
        gate = Gate(store, GateSettings(**settings), origin, [FineTuneStage()])
        report, baseline = gate.baseline(Trial("BF16", Model("BF16", tuned)), None)
        server = Model("Q4_0", variant) if isinstance(variant, np.ndarray) else variant
        return report, gate.variant(Trial("Q4_0", server, is_ours=is_ours), baseline)

    return gate


def reason(report):
    assert (report.passed, report.metrics) == (True, ())
    (note,) = report.not_run
    assert note.check == "fine_tune"
    return note.reason


@pytest.mark.parametrize(("share", "passes"), [(1, True), (0.6, True), (0.4, False), (0, False)])
def test_a_mixture_keeps_its_share_of_the_fine_tune_and_needs_half(run, share, passes):
    of_source, report = run(share * TUNED + (1 - share) * BASE)
    assert "at 10 of 200 positions of the built-in text" in of_source.findings[0].message
    assert (report.metrics[0].name, report.metrics[0].value) == ("fine_tune_kept", pytest.approx(share))
    assert report.passed == passes


def test_the_bases_quant_is_rejected_and_the_fine_tunes_is_not(run):
    assert run(quantized(TUNED, 0.7))[1].passed
    (error,) = errors_in(run(quantized(BASE, 0.7), is_ours=False)[1].findings)
    assert (error.check, error.blame, "made from the fine-tune" in error.message) == ("fine_tune", "conversion", True)


def test_a_variant_reads_only_up_to_the_last_position_that_differs(run):
    run(server := Model("Q4_0", TUNED))
    assert server.read == [Window(WINDOW.tokens[:30], tuple(FACTS))]


def test_an_interval_that_covers_one_half_only_warns(run):
    variant = TUNED.copy()
    variant[FACTS[:6]] = BASE[FACTS[:6]]
    report = run(variant)[1]
    assert report.metrics[0].value < 0.5 < report.metrics[0].interval[1]
    assert [finding.severity for finding in report.findings] == ["warning"]


def test_the_interval_covers_the_mean_share_of_many_roundings():
    tuned = quantized(BASE, 1.5, seed=1000)
    found = shifts.find_shifts([WINDOW], *([dict(enumerate(row)) for row in model] for model in (tuned, BASE)))
    selected = shifts.select_shifts([WINDOW], found)
    variants = (quantized(tuned, 0.5, seed) for seed in range(200))
    shares = [shifts.estimate_share(selected, [dict(enumerate(q[s.position])) for s in selected]) for q in variants]
    mean = np.mean([share.value for share in shares])
    assert len(selected) == shifts.MOST_POSITIONS and mean > 0.9
    assert 0.9 <= np.mean([share.interval[0] < mean < share.interval[1] for share in shares]) < 1


def test_a_source_that_equals_its_base_is_rejected(run):
    (error,) = errors_in(run(TUNED, is_same=True)[0].findings)
    assert (error.check, error.blame, "same weights" in error.message) == ("fine_tune", "source", True)


def test_a_fine_tune_that_the_text_does_not_show_rejects_nothing(run):
    of_source, report = run(quantized(BASE, 2), tuned=quantized(BASE, 0.05))
    assert reason(of_source) == reason(report)
    assert "no clear difference on the built-in text" in reason(report)


def test_without_a_base_nothing_is_said_unless_the_check_is_required(run):
    for depth in ("static", "quick"):
        assert [report.notes for report in run(TUNED, base=None, depth=depth)] == [[], []]
    report = run(TUNED, base=None, required_checks="fine_tune")[1]
    assert "--base" in reason(report) and list(unmet_checks(report.not_run, ["fine_tune"]))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"is_same": True, "depth": "static"}, "--depth quick"),
        ({"is_same": True, "fine_tune": False}, "gate.fine_tune"),
        ({"base": BadArtifactError("fidelity", "It produces NaN.")}, "base model cannot be run. It produces NaN."),
        ({"base": InputError("Cannot read /home/ann/base/x.", "")}, "Cannot read x."),
        ({"base_files": {"tokenizer": {"model": {"vocab": {"y": 0, "z": 1}}}}}, "another vocabulary"),
    ],
)
def test_a_comparison_that_cannot_be_made_is_listed_with_its_reason(run, options, words):
    assert all(words in reason(report) for report in run(TUNED, **options))


def test_a_variant_in_an_engine_without_logits_is_listed_as_not_run(run):
    assert "neither logits nor prompt logprobs" in reason(run(MinimalServer(None, "Q4_0"))[1])


@pytest.mark.parametrize("context_tokens", [31, 32, None])
def test_a_server_is_scored_by_its_prompt_logprobs_if_the_text_fits_its_context(run, monkeypatch, context_tokens):
    def complete(_route, request):
        assert not context_tokens or len(request["prompt"]) + request["max_tokens"] <= context_tokens
        rows = [{str(token): {"logprob": np.log(p)} for token, p in enumerate(row)} for row in TUNED]
        return {"choices": [{"prompt_logprobs": [None, *rows[: len(request["prompt"]) - 1]]}]}

    server = MinimalServer("http://unused", "NVFP4")
    server.has_prompt_logprobs, server.traits = True, lambda: Traits(context_tokens, is_chat=True, can_see=False)
    monkeypatch.setattr("quantship.serving.client.Client.post", staticmethod(complete))
    report = run(server)[1]
    if context_tokens == 31:
        assert "needs a context of 32 tokens" in reason(report)
    else:
        assert report.metrics[0].value == pytest.approx(1)


def test_the_end_of_a_list_is_no_shift():
    ours, theirs = (dict.fromkeys(range(first, first + 20), 0.02) for first in (0, 20))
    assert shifts.find_shifts([Window((1,), (0,))], [ours], [theirs])[0].size == 0


def test_documents_that_begin_alike_count_once():
    windows = [Window((1, 2, 3), (1, 2)), Window((1, 2, 4), (1, 2))]
    found = shifts.find_shifts(windows, [{0: 1, 1: 0}] * 4, [{0: 0, 1: 1}] * 4)
    assert [(each.window, each.position) for each in shifts.select_shifts(windows, found)] == [(0, 1), (0, 2), (1, 2)]


def test_a_base_with_a_smaller_vocabulary_reads_the_text_without_the_new_tokens():
    windows = [Window((100, 1, 2, 101, 3), (0, 1, 3, 4)), Window((100, 101), (0, 1))]
    ours, theirs = shifts.adapt_to_base(windows, 100)
    assert (ours, theirs) == ([Window(windows[0].tokens, (1, 3, 4))], [Window((1, 2, 3), (0, 1, 2))])
