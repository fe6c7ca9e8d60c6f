"""The verdicts on an embedding model's and a reranker's outputs."""

from types import SimpleNamespace

import numpy as np
import pytest

from quantship.api.findings import NotRun, errors_in, unmet_checks
from quantship.api.retrieval import COSINE, RANKING, RELATIVE_ERROR, find_metric
from quantship.api.stages import Origin, Trial
from quantship.recipe.gate import GateSettings
from quantship.registry import STAGES
from quantship.source.task import Retrieval
from quantship.stages.gate import Gate
from quantship.stages.load import LoadStage
from quantship.stages.retrieval.figures import compute_ranking_agreement
from quantship.stages.retrieval.outputs import choose_texts
from quantship.stages.retrieval.stage import Outputs, Reference, RetrievalStage
from tests.stages.test_gate import MinimalServer
from tests.support.retrieval import make_embeddings, with_noise

SCORES = with_noise(np.tile([8.0, 0, -2, -4, -9, -10], (24, 1)), 1)


def judge(rows, source, bits=8.5, task="embedding", one_type=None, refusal=None, is_baseline=False, **settings):
    model = Retrieval(task=task)
    reference = None if source is None else Reference("the source", source, one_type)
    outputs = Outputs(model, choose_texts(model, None, 512), rows, refusal, bits, is_baseline, reference)
    return RetrievalStage().judge(outputs, None, GateSettings(retrieval=settings))


def failed(judgement):
    return {error.check for error in errors_in(judgement.notes)}


def test_the_limits_follow_the_bits_per_weight_unless_the_recipe_sets_them():
    source = make_embeddings()
    rows = with_noise(source, 0.22)
    assert not failed(judge(rows, source, bits=4.5))
    assert "similarity" in failed(judge(rows, source, bits=8.5))
    assert failed(judge(rows, source, bits=16, is_baseline=True)) == {"source"}
    assert not failed(judge(rows, source, bits=8.5, max_relative_error=0.1, min_ranking_agreement=0))


def test_a_high_cosine_does_not_excuse_a_model_whose_embeddings_are_all_alike():
    source = make_embeddings(anisotropy=10)
    judgement = judge(with_noise(source, 1), source, bits=4)
    assert find_metric(judgement.metrics, COSINE).value > 0.99
    assert failed(judgement) == {"similarity", "ranking"}


@pytest.mark.parametrize(
    ("rows", "refusal", "words"),
    [
        (np.full((49, 64), np.nan), None, "NaN"),
        (np.vstack([np.ones((48, 64)), np.zeros(64)]), None, "zeros"),
        (np.ones((49, 32)), None, "32 dimensions"),
        (np.empty(0), 'HTTP 400: {"error":{"message":"Pooling type is none"}}', "no embeddings: Pooling type is none."),
    ],
)
def test_unusable_output_is_rejected_without_figures(rows, refusal, words):
    judgement = judge(rows, make_embeddings(), refusal=refusal)
    assert failed(judgement) == {"output"} and words in judgement.notes[0].message
    assert not judgement.metrics


def test_without_a_source_only_a_ranking_near_chance_is_rejected():
    sound = judge(make_embeddings(), None)
    assert [type(note) for note in sound.notes] == [NotRun] and not find_metric(sound.metrics, RELATIVE_ERROR)
    for rows in (with_noise(make_embeddings(), 100), np.ones((49, 64))):
        assert failed(judge(rows, None)) == {"ranking"}


def test_a_baseline_that_transformers_did_not_run_must_rank_better_than_chance():
    assert failed(judge(with_noise(make_embeddings(), 100), None, is_baseline=True)) == {"ranking"}


@pytest.mark.parametrize("base", [None, "a base model"])
@pytest.mark.parametrize(
    ("required", "is_met"), [("tools", False), ("long_context", False), ("fine_tune", False), ("fidelity", True)]
)
def test_a_required_check_of_chat_models_is_not_met_by_an_embedding_model(store, monkeypatch, base, required, is_met):
    model, rows = Retrieval(task="embedding"), make_embeddings()
    texts, reference = choose_texts(model, None, 512), Reference("the source", rows)
    outputs = Outputs(model, texts, rows, None, 8.5, False, reference, has_base=bool(base))
    monkeypatch.setattr(RetrievalStage, "measure", lambda *_: outputs)
    stages = [stage for stage in STAGES if not isinstance(stage, LoadStage)]
    gate = Gate(store, GateSettings(required_checks=required), Origin(None, None, False, base, "embedding"), stages)
    report = gate.variant(Trial("Q8_0", MinimalServer(None, "Q8_0")), None)
    assert report.passed and find_metric(report.metrics, COSINE)
    assert [note.check for note in report.not_run].count(required) == (0 if is_met else 1)
    assert bool(list(unmet_checks(report.not_run, [required]))) != is_met


def test_one_ruined_text_is_not_lost_in_the_mean():
    source = make_embeddings()
    rows = np.vstack([source[:-1], -source[-1:]])
    assert "similarity" in failed(judge(rows, source, bits=4, min_ranking_agreement=0))


def test_token_types_reject_even_if_their_loss_was_not_measured():
    model = Retrieval(task="reranking")
    outputs = Outputs(model, choose_texts(model, None, 512), SCORES, None, 16, True, None, "Off.", has_token_types=True)
    assert failed(RetrievalStage().judge(outputs, None, GateSettings())) == {"token_types"}


def test_a_reranker_with_the_right_order_but_other_scores_is_rejected():
    assert not failed(judge(with_noise(SCORES, 0.1), SCORES, task="reranking"))
    judgement = judge(SCORES / 50, SCORES, task="reranking")
    assert failed(judgement) == {"similarity"} and find_metric(judgement.metrics, RANKING).value == 1


def test_missing_token_types_are_blamed_on_the_engine_and_accepting_them_still_tests_the_file():
    one_type = with_noise(SCORES, 6)
    options = {"task": "reranking", "one_type": one_type}
    (error,) = errors_in(judge(one_type, SCORES, **options).notes)
    assert (error.check, error.blame) == ("token_types", "engine")
    accepted = judge(one_type, SCORES, ignore_token_types=True, **options)
    assert [note.severity for note in accepted.notes] == ["warning"]
    assert find_metric(accepted.metrics, RELATIVE_ERROR).value > 0.1
    assert "similarity" in failed(judge(one_type / 2, SCORES, ignore_token_types=True, **options))
    assert not judge(SCORES, SCORES, task="reranking", one_type=SCORES + 0.01).notes


def test_swapping_a_near_tie_costs_less_agreement_than_swapping_a_clear_order():
    source = np.array([[9, 1.01, 1]])
    assert compute_ranking_agreement(np.array([[9, 1, 1.01]]), source) > 0.999
    assert compute_ranking_agreement(np.array([[1.01, 9, 1]]), source) < 0.51
    assert compute_ranking_agreement(-source, source) == 0


def test_the_texts_have_the_models_prompts_and_excerpts_that_fit_its_context(tmp_path):
    (tmp_path / "text").write_text("潮汐" * 10_000)
    evaluation = SimpleNamespace(file=SimpleNamespace(path=tmp_path / "text"))
    texts = choose_texts(Retrieval(task="embedding", query_prompt="Q: "), evaluation, 512)
    assert all(query.startswith("Q: ") for query in texts.queries)
    excerpts = [passage for passage in texts.passages if "潮" in passage]
    assert len(excerpts) == 24 and max(len(each.encode()) for each in excerpts) <= 400
    assert all(own[0] == number and len(set(own)) == 6 for number, own in enumerate(texts.candidates))
