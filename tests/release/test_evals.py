"""Made-up task scores reach every output of a release, and the items' text reaches none that is published."""

import json
import re

import pytest
from huggingface_hub import ModelCard
from mlflow import MlflowClient
from rich.console import Console

from quantship.api.evals import EvalResult, Flip
from quantship.api.findings import Finding, GateReport
from quantship.cli.check import _print_result
from quantship.cli.summary import print_scores, print_summary
from quantship.core.store import Store
from quantship.pipeline.check_result import Checked, make_result
from quantship.pipeline.decide import combine_reports
from quantship.release.assemble import assemble
from quantship.release.card.card import render_summary
from quantship.release.card.evals import tabulate_scores
from quantship.release.gc.references import find_releases
from quantship.release.mlflow.events import Built
from quantship.release.mlflow.experiment import tracking_uri
from quantship.release.mlflow.outbox import record_events
from quantship.service.report import Measured, Report, gather_reports
from quantship.service.shared_store import SharedStore
from tests.support.fake_release import GGUF, NVFP4, publish, published, run_cli, statuses, with_report
from tests.support.stored_release import StoredRelease

pytestmark = pytest.mark.slow
SECRET = "Quokka-4711"
OWN = "help | <b>desk</b>"
ARC = EvalResult(
    **{"task": "arc_easy", "metric": "acc_norm,none", "n": 500, "items_available": 2376, "margin": 0.01},
    **{"baseline": 0.6, "value": 0.588, "recovery": 0.98, "interval": (-0.031, 0.007)},
    **{"flips": 44, "lost": 25, "gained": 19, "verdict": "inconclusive", "items_needed": 4200},
    **{"dataset": "allenai/ai2_arc", "dataset_config": "ARC-Easy", "split": "test"},
)
DESK = EvalResult(
    **{"task": OWN, "metric": "exact_match,strict", "n": 40, "items_available": 40, "margin": 0.1},
    **{"baseline": 0.5, "value": 0.5, "recovery": 1, "interval": (-0.08, 0.08), "verdict": "pass"},
    **{"num_fewshot": 5, "is_chat": True, "is_own": True},
)
FLIPS = tuple(
    Flip(
        **{"task": "arc_easy", "item": n + 1, "baseline_score": n < 25, "score": n >= 25},
        **{field: f"<i>{SECRET}</i> {field}" for field in ("prompt", "expected", "baseline_answer", "answer")},
    )
    for n in range(44)
)


def scored(outcome, **changes):
    if outcome.name != "BF16":
        return with_report(outcome, evals=(ARC.model_copy(update=changes), DESK), flips=FLIPS)
    itself = {"recovery": 1, "interval": (0, 0), "flips": 0, "lost": 0, "gained": 0, "verdict": "pass"}
    return with_report(outcome, evals=tuple(r.model_copy(update=itself | {"value": r.baseline}) for r in (ARC, DESK)))


@pytest.fixture
def make_release(release_factory):
    def make(*names, unscored=(), changes=None, **options):
        store, evidence, outcomes = release_factory.measure(*names, **options)
        return assemble(store, evidence, [o if o.name in unscored else scored(o, **changes or {}) for o in outcomes])

    return make


def indexed(card):
    return ModelCard(card.decode()).data.eval_results or []


def indexed_variants(hub, repo=GGUF):
    return sorted({result.metric_args["variant"] for result in indexed(hub.files(repo)["README.md"])})


def has_leaked(hub):
    return any(SECRET.encode() in data for files in hub.commits.values() for data in files.values())


def test_the_card_the_report_and_both_summaries_show_the_scores(make_release, capsys):
    release = make_release("Q4_K_M", "NVFP4")
    print_summary(release, stderr=False)
    card, report = ((release.folders[1] / name).read_text() for name in ("README.md", "report.html"))
    summary, terminal = render_summary(release.manifest, []), capsys.readouterr().out
    for text in (card, report, summary, terminal):
        for figure in ("60.0", "58.8", "98.0%", "1.2 (-3.1 to +0.7)", "25 / 19", "500 of 2,376", "about 4,200 items"):
            assert figure in text
        assert text.count("acc_norm, 0-shot, without the chat template, margin 1 point.") == 1
        assert "exact_match with the filter strict, 5-shot, with the chat template, margin 10 points." in text
        assert "NVFP4†" in text and "† Measured on llama.cpp" in text and "Q4_K_M†" not in text
        assert "task benchmarks" not in text
    assert all("<b>desk" not in text for text in (card.partition("\n---\n")[2], report, summary))
    assert str(release.folder / "flips.jsonl") in terminal
    assert all(SECRET not in text for text in (card, summary, terminal, json.dumps(release.document())))


def test_a_release_without_scores_says_so_and_has_the_key_only_in_its_json_output(release_factory):
    release = release_factory.release("Q4_K_M")
    card = (release.folder / "README.md").read_text()
    assert "**task benchmarks**" in card and "model-index" not in card and "Task scores" not in card
    assert [variant["evals"] for variant in release.document()["variants"]] == [[], []]
    assert not any("evals" in each for each in json.loads((release.folder / "manifest.json").read_text())["variants"])
    assert not (release.folder / "flips.jsonl").exists()


def test_the_card_names_the_released_variants_that_were_not_scored(make_release):
    release = make_release("Q8_0", "Q4_K_M", unscored=["Q8_0"])
    assert "**task benchmarks**: No task was scored for Q8_0." in (release.folder / "README.md").read_text()
    assert [len(variant["evals"]) for variant in release.document()["variants"]] == [2, 0, 2]


def test_the_baseline_has_rows_only_where_no_variant_was_scored(make_release):
    assert "| arc_easy | BF16 |" not in render_summary(make_release("Q4_K_M").manifest, [])
    assert "| arc_easy | BF16 |" in render_summary(make_release("Q4_K_M", unscored=["Q4_K_M"]).manifest, [])


def test_a_task_that_was_scored_in_two_ways_is_explained_for_each_variant():
    other = ARC.model_copy(update={"num_fewshot": 5, "baseline_engine": "vllm"})
    first, second = tabulate_scores([("Q8_0", ARC), ("Q4_K_M", other)]).notes[1:]
    assert first.startswith("arc_easy of Q8_0: acc_norm, 0-shot")
    assert second.startswith("arc_easy of Q4_K_M: acc_norm, 5-shot") and second.endswith("baseline scored in vLLM.")


def test_a_terminal_that_is_too_narrow_for_the_table_gets_a_line_for_each_row(capsys):
    print_scores(Console(width=80, soft_wrap=True), tabulate_scores([("Q4_K_M", ARC)]))
    line = capsys.readouterr().out.splitlines()[0]
    assert line.startswith("arc_easy Q4_K_M: inconclusive, needs about 4,200 items; baseline 60.0, score 58.8")


def test_the_local_release_has_the_flips_and_still_verifies(make_release, release_factory):
    release = make_release("Q4_K_M")
    report = (release.folder / "report.html").read_text()
    assert re.findall(r"<details>\n<summary>arc_easy: (\d+ items \w+)", report) == ["25 items lost", "19 items gained"]
    assert report.count(f"&lt;i&gt;{SECRET}&lt;/i&gt; prompt") == 20 + 19 and "<i>" not in report
    lines = [json.loads(line) for line in (release.folder / "flips.jsonl").read_text().splitlines()]
    assert lines == [{"variant": "Q4_K_M", "engine": "llama.cpp", "target": "cpu", **f.model_dump()} for f in FLIPS]
    assert run_cli("verify", release.folder, "--json").document["findings"] == []
    assert [local.list_foreign_files() for local in find_releases(release_factory.home)] == [[]]
    assert make_release("Q4_K_M").folder == release.folder


@pytest.mark.parametrize("settings", [{}, {"include_probes": True}, {"pull_request": True}])
def test_no_item_is_published(make_release, hub, settings):
    release = make_release("Q4_K_M", "NVFP4", publish=settings)
    assert statuses(publish(release)) == ["proposed" if "pull_request" in settings else "committed"] * 2
    assert not has_leaked(hub) and not any("flips.jsonl" in files for files in hub.commits.values())
    if "pull_request" not in settings:
        assert published(hub)["variants"][1]["evals"][0]["value"] == 0.588
        assert run_cli("verify", GGUF, "--json").document["findings"] == []
        assert statuses(publish(release)) == ["unchanged"] * 2


def test_no_item_is_published_in_low_disk_mode(release_factory, hub):
    run = StoredRelease(release_factory, "Q4_K_M").with_low_disk()
    run.outcomes["Q4_K_M"] = scored(run.offload("Q4_K_M"))
    assert run.publish()[0].status == "committed"
    assert indexed_variants(hub) == ["Q4_K_M"] and not has_leaked(hub)


def test_the_model_index_names_the_variant_the_items_and_a_repack(make_release, hub):
    publish(make_release("Q4_K_M", "NVFP4"))
    arc, own = indexed(hub.files(GGUF)["README.md"])
    assert (arc.dataset_type, arc.dataset_config, arc.dataset_split) == ("allenai/ai2_arc", "ARC-Easy", "test")
    assert (arc.metric_type, arc.metric_value) == ("acc_norm", 0.588)
    assert arc.metric_name.startswith("Q4_K_M: ") and "500 of 2,376 items" in arc.metric_name
    assert (own.dataset_type, own.dataset_name, own.dataset_config) == ("custom", OWN, None)
    assert all("weights only" in result.metric_name for result in indexed(hub.files(NVFP4)["README.md"]))


def test_the_model_index_has_only_released_variants_after_merges_waivers_and_withdrawals(
    make_release, release_factory, hub
):
    store, evidence, outcomes = release_factory.measure("Q4_K_M", "Q2_K")
    baseline, q4, q2 = map(scored, outcomes)
    q2 = with_report(q2, [Finding(check="evals", severity="error", message="It lost 9 points.")])
    release = assemble(store, evidence, [baseline, q4, q2])
    publish(release)
    assert indexed_variants(hub) == ["Q4_K_M"]
    publish(release, "--waive", "Q2_K:evals", "--reason", "Small.")
    publish(make_release("Q8_0"))
    assert indexed_variants(hub) == ["Q2_K", "Q4_K_M", "Q8_0"]
    assert run_cli("withdraw", GGUF, "Q4_K_M").status == 0
    assert indexed_variants(hub) == ["Q2_K", "Q8_0"] and not has_leaked(hub)


def test_scores_stay_when_a_release_without_them_adds_a_target(make_release, release_factory, hub):
    publish(make_release("Q4_K_M"))
    publish(release_factory.release("Q4_K_M", target="h100"))
    entry = published(hub)["variants"][1]
    assert ["evals" in run for run in entry["runs"]] == [False, True] and entry["evals"] == entry["runs"][1]["evals"]
    assert b"task benchmarks" not in hub.files(GGUF)["README.md"]


def test_the_scores_and_flips_of_every_worker_reach_the_release(release_factory, tmp_path):
    shared, by_target = SharedStore(str(tmp_path / "shared")), {}
    for target, value in (("h100", 0.5), ("a100", 0.4)):
        store, evidence, outcomes = release_factory.measure("Q4_K_M", target=target)
        outcomes = [scored(outcome, value=value) for outcome in outcomes]
        shared.write(target, Report(measured=Measured.of(store, shared, evidence, outcomes, leads=not by_target)))
        by_target[target] = shared.read(target, Report).measured
    coordinator = Store(tmp_path / "coordinator")
    release = assemble(coordinator, *gather_reports(coordinator, shared, evidence.plan, by_target))
    entry = release.manifest.variants[1]
    assert (entry.evals[0].value, [run.evals[0].value for run in entry.runs]) == (0.5, [0.5, 0.4])
    assert len((release.folder / "flips.jsonl").read_text().splitlines()) == 2 * len(FLIPS)
    assert "| Q4_K_M in llama.cpp on a100 | 60.0 | 40.0 |" in (release.folder / "README.md").read_text()


def test_compare_shows_the_scores_that_changed(make_release):
    a, b = make_release("Q4_K_M"), make_release("Q4_K_M", changes={"value": 0.5, "verdict": "fail"})
    result = run_cli("compare", a.folder, b.folder, "--json")
    assert {change["key"]: change["b"] for change in result.document["variants"][1]["changes"]} == {
        "arc_easy score (cpu, llama.cpp)": 0.5,
        "arc_easy verdict (cpu, llama.cpp)": "fail",
    }


@pytest.mark.mlflow
def test_mlflow_has_each_tasks_figures_and_verdict(make_release, release_factory):
    release = make_release("Q4_K_M")
    parent = record_events(release_factory.home, [Built(manifest=release.manifest, folders=release.folders)])
    client = MlflowClient(tracking_uri(release_factory.home))
    (run,) = client.search_runs([client.get_experiment_by_name("quantship").experiment_id], "params.variant = 'Q4_K_M'")
    figures = {"score": 0.588, "baseline": 0.6, "recovery": 0.98, "difference": -0.012, "difference_low": -0.031}
    figures |= {"difference_high": 0.007, "flips": 44, "lost": 25, "gained": 19, "items": 500}
    assert {name: run.data.metrics[f"evals/arc_easy/{name}"] for name in figures} == pytest.approx(figures)
    verdicts = {key: value for key, value in run.data.tags.items() if key.endswith("/verdict")}
    assert verdicts.pop("evals/arc_easy/verdict") == "inconclusive"
    assert [(bool(re.fullmatch(r"evals/[\w-]+/verdict", key)), value) for key, value in verdicts.items()] == [
        (True, "pass")
    ]
    assert "flips.jsonl" in [file.path for file in client.list_artifacts(parent)]


def test_check_prints_the_scores_and_saves_the_flips(release_factory, capsys):
    _, evidence, (_, outcome) = release_factory.measure("NVFP4")
    report = combine_reports(scored(outcome), evidence.plan.recipe, evidence.plan.builder)
    result = make_result(Checked(name="m"), report, release_factory.home)
    _print_result(result, stderr=False)
    printed = capsys.readouterr().out
    assert "-1.2 (-3.1 to +0.7)" in printed and str(result.flips_path) in printed and SECRET not in printed
    assert "The task scores are those of a repack" in printed
    assert tuple(map(Flip.model_validate_json, result.flips_path.read_text().splitlines())) == FLIPS
    assert result.model_dump(mode="json")["evals"][0]["interval"] == [-0.031, 0.007]


def test_check_shows_a_score_without_a_baseline_alone_and_always_has_the_key(capsys):
    alone = ARC.model_copy(update={"baseline": None, "interval": None, "recovery": None})
    _print_result(make_result(Checked(name="m"), GateReport(findings=(), evals=(alone,))), stderr=False)
    printed = capsys.readouterr().out
    assert "58.8" in printed and "not compared" in printed and "25 / 19" not in printed
    assert make_result(Checked(name="m"), GateReport(findings=())).model_dump(mode="json")["evals"] == []
