"""Made-up releases in a real MLflow server."""

import pytest
from mlflow import MlflowClient

from quantship.engine.launch import private_address
from quantship.tracking.events import Built
from quantship.tracking.outbox import tell
from tests.support.files import checkpoint_files
from tests.support.made_up import GGUF, command, publish
from tests.support.servers import mlflow_server

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow")) as url:
        yield url


@pytest.fixture
def client(url, workshop, request, monkeypatch):
    # A source of its own gives each test releases of its own.
    workshop.hub.push("org/m", checkpoint_files(test=request.node.name))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    return MlflowClient(url)


def runs_of(client, release):
    experiment = client.get_experiment_by_name("quantship").experiment_id
    runs = client.search_runs([experiment], f"tags.`quantship.release` LIKE '{release.manifest.release}%'")
    by_name = {run.data.params.get("variant", "parent"): run for run in runs}
    assert len(by_name) == len(runs)
    return by_name


def built(release):
    return Built(manifest=release.manifest, folders=release.folders)


def test_variants_are_siblings_of_the_baseline_with_the_same_names(client, workshop):
    release = workshop.release("Q4_K_M", "Q2_K", "NVFP4", failing={"Q2_K": "kld"})
    parent = tell(workshop.home, [built(release)])
    runs = runs_of(client, release)
    assert list(runs) == ["BF16", "Q4_K_M", "Q2_K", "NVFP4", "parent"]
    children = [run for name, run in runs.items() if name != "parent"]
    assert {run.data.tags["mlflow.parentRunId"] for run in children} == {parent}
    assert len({frozenset(run.data.params) for run in children}) == 1
    assert runs["BF16"].data.metrics.keys() == runs["Q4_K_M"].data.metrics.keys() == runs["NVFP4"].data.metrics.keys()
    q4 = runs["Q4_K_M"]
    assert q4.data.metrics["speed/decode_ratio_to_baseline"] == 4
    assert q4.data.metrics["size/ratio_to_baseline"] == pytest.approx(0.25, abs=0.001)
    sweep = client.get_metric_history(q4.info.run_id, "speed/by_streams/output_tokens_per_s")
    assert [(point.step, point.value) for point in sweep] == [(1, 50), (4, 200)]
    assert runs["Q2_K"].data.tags.items() >= {"verdict": "fail", "blame": "unknown", "hub_commit": "none"}.items()
    files = {name: {file.path for file in client.list_artifacts(run.info.run_id)} for name, run in runs.items()}
    assert files["parent"] >= {"manifest.json", "quantship-recipe.yaml", "report.html", "size-against-kld.png"}
    assert "Q2_K.jsonl" in files["Q2_K"]


@pytest.mark.parametrize("call", ["create_run", "log_batch", "log_artifact", "create_model_version"])
def test_an_answer_that_is_lost_makes_no_duplicate(client, workshop, monkeypatch, call):
    original, faults = getattr(MlflowClient, call), [ConnectionError("lost"), None]

    def losing_an_answer(*arguments, **options):
        answer = original(*arguments, **options)
        if faults and (fault := faults.pop(0)):
            raise fault
        return answer

    monkeypatch.setattr(MlflowClient, call, losing_an_answer)
    release = workshop.release("Q4_K_M", publish={"repos": {"GGUF": call}})
    publish(release), publish(release)
    runs = runs_of(client, release)
    assert [run.info.status for run in runs.values()] == ["FINISHED"] * 3
    assert len(client.get_metric_history(runs["Q4_K_M"].info.run_id, "quality/kld_nats")) == 1
    assert len(client.search_model_versions(f"name = 'acme--{call}--Q4_K_M'")) == 1


def test_results_wait_while_the_server_is_down_and_the_next_run_sends_them(client, workshop, url, monkeypatch):
    first, second = (workshop.release(name, publish={"repos": {"GGUF": "later"}}) for name in ("Q2_K", "Q4_K_M"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", private_address().url.replace("//", "//me:secret@"))
    result = publish(first)
    assert (result.status, "the next run sends them" in result.stderr, "secret" in result.stderr) == (0, True, False)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
    tell(workshop.home, [built(second)])
    assert runs_of(client, first)["Q2_K"].data.tags["hub_commit"] == workshop.hub.heads["acme/later"]
    assert not list((workshop.home / "mlflow-outbox").iterdir())


def test_the_alias_follows_the_hub(client, workshop):
    def current(variant):
        version = client.get_registered_model(f"acme--m-GGUF--{variant}").aliases.get("current")
        return version and client.get_model_version(f"acme--m-GGUF--{variant}", version)

    first = workshop.release("Q4_K_M", "Q2_K", failing={"Q2_K": "kld"})
    publish(first, "--waive", "Q2_K:kld", "--reason", "Small.")
    waived = runs_of(client, first)["Q2_K"]
    assert waived.data.tags.items() >= {"verdict": "fail", "waiver": "kld: Small.", "published": "yes"}.items()
    assert (current("Q2_K").run_id, current("Q2_K").tags["waiver"]) == (waived.info.run_id, "kld: Small.")
    second = workshop.release("Q4_K_M", seed=1)
    publish(second)
    assert current("Q4_K_M").run_id == runs_of(client, second)["Q4_K_M"].info.run_id
    assert runs_of(client, first)["Q4_K_M"].data.tags["published"] == "no longer"
    command("withdraw", GGUF, "--restore")
    assert current("Q4_K_M").run_id == runs_of(client, first)["Q4_K_M"].info.run_id
    command("withdraw", GGUF, "Q2_K")
    assert current("Q2_K") is None
