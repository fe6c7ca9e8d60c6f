"""Regression checks against the previous release. The answers come from a scripted server."""

from dataclasses import replace

import pytest

from quantship.api.findings import Fidelity, errors_in, report_of
from quantship.api.speed import GpuUse
from quantship.api.stages import StageContext, Trial
from quantship.core.errors import InputError
from quantship.core.store import Store
from quantship.corpus.text import Corpus, Text
from quantship.engines.endpoint import open_endpoint
from quantship.manifest.history import History
from quantship.pipeline.outcome import Outcome, Run
from quantship.pipeline.plan import make_plan
from quantship.recipe.gate import GateSettings, Regression
from quantship.recipe.profile import Profile
from quantship.release.assemble import Evidence, assemble
from quantship.source.checkpoint import fetch_checkpoint
from quantship.stages.behaviour.stage import BehaviourStage
from quantship.stages.gate import run_stages
from quantship.stages.regression import RegressionStage, check_variant_regression
from tests.support.files import as_artifact, checkpoint_files, write_files, write_small_gguf
from tests.support.scripted_models import LOOP, answer_if, answer_sometimes, answer_well, prompt_of
from tests.support.scripted_server import ScriptedServer, Turn

pytestmark = pytest.mark.slow

SETTINGS = GateSettings(thinking="disabled")


def fidelity(perplexity=20, kld=0.05):
    return Fidelity.of_the_reference(510, perplexity).model_copy(update={"kld": kld})


def talked_to(store, script, defers=False):
    with ScriptedServer(script) as server:
        trial = Trial("BF16", open_endpoint(server.url), needed_exercises=frozenset() if defers else None)
        context = StageContext(store, SETTINGS, None, trial, is_baseline=True)
        context, _ = run_stages(context, [BehaviourStage()])
        return context, context.report


def forgets_the_dog(request):
    is_far_back = len(prompt_of(request)) > 6000 and prompt_of(request).endswith("dog?")
    return Turn("I cannot say.") if is_far_back else answer_well(request)


@pytest.fixture
def history(store, tmp_path):
    """Release a healthy checkpoint, and return a function that builds a later checkpoint's History."""
    folder = write_files(tmp_path / "m", checkpoint_files())
    plan, file = make_plan(str(folder), quants=["Q4_0"]), as_artifact(write_small_gguf(tmp_path / "m.gguf"))
    text = Text("built-in", file.files[0], 2, 512)
    reports = {"BF16": talked_to(store, answer_well, defers=True)[1], "Q4_0": talked_to(store, forgets_the_dog)[1]}
    outcomes = [
        Outcome(
            name,
            runs=[Run(name, "llama.cpp", "1", "cpu", Profile(), report=report.adding([], fidelity=fidelity()))],
        ).with_artifact(file)
        for name, report in reports.items()
    ]
    release = assemble(
        store, Evidence(plan, fetch_checkpoint(store, plan.source), Corpus(None, text), None, {}), outcomes
    )

    def later(*, retrained=True, name="m", chunks=2, previous="auto", reference="BF16"):
        files = checkpoint_files()
        files["model.safetensors"] = files["model.safetensors"][:-1] + bytes([retrained])
        source = make_plan(str(write_files(tmp_path / "later" / name, files)), quants=["Q4_0"]).source
        previous = release.folder.parent if previous == "named" else previous
        settings = SETTINGS.model_copy(update={"previous": previous, "reference": reference})
        return History(
            store.home, fetch_checkpoint(store, source), Text("built-in", file.files[0], chunks, 512), settings
        )

    return later


def test_the_previous_release_is_the_latest_with_other_weights_unless_the_recipe_names_one(history):
    def finds(**options):
        return history(**options).find_baseline("llama.cpp", "default") is not None

    assert [finds(), finds(name="step-2000", previous="named")] == [True, True]
    assert [finds(retrained=False), finds(name="step-2000"), finds(previous="none")] == [False, False, False]


@pytest.mark.parametrize(
    ("script", "perplexity", "evidence"),
    [
        (answer_well, 21, None),
        (answer_well, 23, "Its perplexity is 23, and was 20"),
        (answer_sometimes(0.5, Turn(LOOP)), 20, "answers loop"),
        (answer_if(lambda request: "briefly" in prompt_of(request), Turn("I cannot say.")), 20, "are wrong"),
        # The earlier baseline deferred the long prompts, so the right answers of its Q4_0 stand in.
        (answer_if(lambda request: len(prompt_of(request)) > 6000, Turn("I cannot say.")), 20, "from far back"),
    ],
)
def test_a_source_that_has_become_worse_is_blamed(history, store, script, perplexity, evidence):
    earlier = history().find_baseline("llama.cpp", "default")
    context = replace(
        talked_to(store, script)[0], previous=earlier, report=report_of([], fidelity=fidelity(perplexity))
    )
    errors = errors_in(run_stages(context, [RegressionStage()])[0].report.findings)
    assert [(error.blame, evidence in error.message) for error in errors] == [("source", True)] * bool(evidence)


def test_the_regression_limit_applies_only_on_the_same_evaluation_text_and_reference(history):
    def notes(kld, in_transformers=False, **options):
        earlier = history(**options).find_variant("Q4_0", "llama.cpp", "default", ["other bytes"])
        limits = Regression(max_kld_ratio=1.2)
        return check_variant_regression(fidelity(kld=kld), earlier, limits, has_transformers_reference=in_transformers)

    assert notes(0.055) == []
    assert [error.blame for error in errors_in(notes(0.07))] == ["quantization"]
    for change in ({"chunks": 3}, {"reference": "Q8_0"}, {"in_transformers": True}):
        assert [type(note).__name__ for note in notes(0.07, **change)] == ["NotRun"]


def test_the_answers_of_an_unserved_baseline_are_listed_as_not_compared(history, store):
    earlier, trial = history().find_baseline("llama.cpp", "default"), Trial("BF16", None, why_unserved="Too large.")
    report = report_of([], fidelity=fidelity())
    context = StageContext(store, SETTINGS, None, trial, is_baseline=True, previous=earlier, report=report)
    (note,) = run_stages(context, [RegressionStage()])[0].report.not_run
    assert (note.check, note.reason.endswith("Too large.")) == ("regression", True)


def test_a_missing_previous_release_is_refused_before_any_work(tmp_path):
    (tmp_path / "recipe.yaml").write_text("gate: {previous: last-month}")
    with pytest.raises(InputError, match=r"last-month, which holds no manifest\.json"):
        make_plan(str(write_files(tmp_path / "m", checkpoint_files())), str(tmp_path / "recipe.yaml"))


def test_a_speed_is_compared_with_the_last_one_of_the_same_lengths_and_target(release_factory):
    release = release_factory.release("Q4_K_M")
    before, store = release.manifest.variants[1].speed, Store(release_factory.home)
    history = History(release_factory.home, fetch_checkpoint(store, make_plan("org/m").source), None, SETTINGS)

    def earlier(variant="Q4_K_M", target="cpu", **changes):
        previous = history.find_speed(variant, ("llama.cpp", target, "default"), before.model_copy(update=changes))
        return previous and previous.speed

    assert earlier(decode_tokens_per_s=1) == before
    assert earlier() is None  # the very same measurement
    two = GpuUse(count=2, offloaded_share=1, peak_memory_bytes=None)
    for other in ({"variant": "Q2_K"}, {"target": "h100"}, {"prompt_tokens": 64}, {"gpus": two}):
        assert earlier(decode_tokens_per_s=1, **other) is None
