"""The base model's part in a release: its identity, its card, publishing and the service."""

import shutil
from types import SimpleNamespace

import pytest
import yaml

from quantship.core.errors import InputError
from quantship.core.store import Store
from quantship.manifest.history import History
from quantship.pipeline.decide import apply_all_requirements
from quantship.pipeline.plan import make_plan
from quantship.recipe.model import Recipe
from quantship.release.assemble import assemble
from quantship.release.hub.access import check_can_publish
from quantship.release.recheck import gate_again
from quantship.service.job_spec import ReleaseSpec
from quantship.service.report import Measured, gather_reports
from quantship.service.shared_store import SharedStore
from quantship.source.checkpoint import prepare_checkpoint
from tests.support.adapters import adapter_files, factors
from tests.support.fake_release import publish, statuses
from tests.support.files import checkpoint_files, write_files

pytestmark = pytest.mark.slow
REPO = "acme/bot-GGUF"


@pytest.fixture
def adapter(tmp_path):
    return write_files(tmp_path / "runs" / "bot" / "checkpoint-500", adapter_files())


def front_matter(release):
    return yaml.safe_load((release.folder / "README.md").read_text().split("---\n")[1])


def test_the_card_names_the_base_and_keeps_its_licence(release_factory, hub, adapter):
    hub.push("org/bot", adapter_files() | {"LICENSE": b"The adapter's."})
    local, remote = (release_factory.release("Q4_K_M", source=source) for source in (adapter, "org/bot"))
    keys = ("base_model", "base_model_relation", "license")
    assert [front_matter(local)[key] for key in keys] == ["org/m", "finetune", "apache-2.0"]
    assert [front_matter(remote)[key] for key in keys] == ["org/bot", "quantized", "apache-2.0"]
    licences = (local.folder / "LICENSE", remote.folder / "LICENSES" / "base-model-LICENSE")
    assert {path.read_bytes() for path in licences} == {hub.files("org/m")["LICENSE"]}
    assert f"--base org/m@{hub.heads['org/m']}" in (local.folder / "README.md").read_text()


@pytest.mark.parametrize("is_adapter", [True, False])
def test_a_local_base_is_found_from_the_recipe_and_is_not_named_in_published_files(
    release_factory, hub, tmp_path, is_adapter
):
    base = write_files(tmp_path / "lr=3" / "Zephyr", checkpoint_files())
    files = adapter_files(base_model_name_or_path=str(base)) if is_adapter else checkpoint_files(step=1)
    (recipe := tmp_path / "r.yaml").write_text("source: {base: lr=3/Zephyr}")
    folder = write_files(tmp_path / "bot", files)
    assert make_plan(str(folder), str(recipe)).source.base.location == base
    release = release_factory.release("Q4_K_M", source=folder, recipe={"source": {"base": "lr=3/Zephyr"}})
    assert statuses(publish(release)) == ["committed"]
    assert [name for name, data in hub.files(REPO).items() if b"Zephyr" in data or b"lr=3" in data] == []
    assert bool(release.manifest.source.base.files) == is_adapter


def test_an_adapter_is_the_same_model_only_on_the_same_base(release_factory, hub, adapter, tmp_path):
    publish(release_factory.release("Q4_K_M", source=adapter))
    copy = str(shutil.copytree(adapter, tmp_path / "elsewhere" / "bot"))
    check_can_publish(make_plan(copy, quants=["Q4_K_M"]), "acme")
    hub.push("org/other", checkpoint_files(other=True))
    with pytest.raises(InputError, match="another source"):
        check_can_publish(make_plan(copy, quants=["Q4_K_M"], base="org/other"), "acme")
    recipe = {"source": {"base": "org/other"}}
    assert publish(release_factory.release("Q4_K_M", source=copy, recipe=recipe, seed=1)).status == 2


def test_the_next_checkpoint_is_compared_with_the_last_and_updates_its_repo(release_factory, adapter):
    first = release_factory.release("Q4_K_M", source=adapter)
    publish(first)

    def find_previous(folder):
        store, evidence, _ = release_factory.measure("Q4_K_M", source=folder)
        history = History(store.home, evidence.checkpoint, evidence.corpus.evaluation, evidence.plan.recipe.gate)
        return history.find_baseline("llama.cpp", "default")

    later = write_files(adapter.with_name("checkpoint-1000"), adapter_files(factors(1)))
    assert (find_previous(adapter), find_previous(later).release) == (None, first.manifest.release)
    assert statuses(publish(release_factory.release("Q4_K_M", source=later, seed=1))) == ["committed"]


@pytest.mark.parametrize("is_adapter", [True, False])
def test_a_private_base_needs_the_opt_in_for_a_public_release(release_factory, hub, tmp_path, is_adapter):
    hub.private.add("org/m")
    folder = write_files(tmp_path / "bot", adapter_files() if is_adapter else checkpoint_files(step=1))
    for allowed, status in (([], 2), (["org/m"], 0)):
        recipe = {"source": {"base": "org/m"}, "publish": {"public": True, "public_sources": allowed}}
        result = publish(release_factory.release("Q4_K_M", source=folder, recipe=recipe))
        assert (result.status, "org/m is private" in result.stderr) == (status, bool(status))


def test_a_worker_merges_without_the_coordinators_folders(store, tmp_path):
    base = write_files(tmp_path / "own" / "m", checkpoint_files())
    folder = write_files(tmp_path / "own" / "bot", adapter_files(base_model_name_or_path=str(base)))
    request, shared = make_plan(str(folder)), SharedStore(str(tmp_path / "shared"))
    sent, expected = ReleaseSpec.pack(store, shared, request, "cpu"), prepare_checkpoint(store, request.source, None)
    shutil.rmtree(tmp_path / "own")
    worker = Store(tmp_path / "worker")
    source = ReleaseSpec.model_validate_json(sent.model_dump_json()).unpack(worker, shared)[0].source
    assert (source.name, prepare_checkpoint(worker, source, None).digest) == ("bot", expected.digest)


def test_the_coordinator_records_the_source_as_a_local_release_does(release_factory, adapter, tmp_path):
    store, evidence, outcomes = release_factory.measure("Q4_K_M", source=adapter)
    shared, coordinator = SharedStore(str(tmp_path / "shared")), Store(tmp_path / "coordinator")
    measured = Measured.of(store, shared, evidence, outcomes, leads=True)
    gathered, joined = gather_reports(coordinator, shared, evidence.plan, {"cpu": measured})
    ours = assemble(coordinator, gathered, apply_all_requirements(gathered.plan, joined))
    local = assemble(store, evidence, outcomes).manifest
    assert (ours.manifest.source, ours.manifest.source_card) == (local.source, local.source_card)
    assert (ours.folder / "LICENSE").is_file()


@pytest.fixture
def verify_deep(store, monkeypatch):
    """Return the source that the gate gets, and the warnings about it."""

    def verify(release, source=None, base=None, recipe=None):
        def check_artifact(request, *_):
            sources.append(request.source)
            return SimpleNamespace(findings=(), not_run=(), verdict="pass")

        sources = []
        monkeypatch.setattr("quantship.release.recheck.check_artifact", check_artifact)
        findings = list(gate_again(store, release.folder, release.manifest, source, recipe, None, base))
        return sources[-1], [finding.message for finding in findings if finding.severity == "warning"]

    return verify


def test_a_deep_verification_merges_into_the_recorded_commit(release_factory, hub, verify_deep):
    hub.push("org/bot", adapter_files())
    release, recorded = release_factory.release("Q4_K_M", source="org/bot"), hub.heads["org/m"]
    hub.push("org/m", checkpoint_files(newer=True))
    source, warnings = verify_deep(release)
    assert (source.base.pinned, warnings) == (f"org/m@{recorded}", [])


@pytest.mark.parametrize("has_recipe", [False, True])
@pytest.mark.parametrize("is_local", [False, True])
def test_a_full_fine_tune_is_verified_without_a_base_that_cannot_be_read(
    release_factory, hub, verify_deep, tmp_path, monkeypatch, is_local, has_recipe
):
    hub.push("org/bot", checkpoint_files(step=1))
    folder = write_files(tmp_path / "m", checkpoint_files())
    sections = {"source": {"base": str(folder) if is_local else "org/m"}}
    release = release_factory.release("Q4_K_M", "Q8_0", source="org/bot", recipe=sections)
    shutil.rmtree(folder)
    hub.private.add("org/m")
    monkeypatch.delenv("HF_TOKEN")
    source, (warning,) = verify_deep(release, recipe=Recipe.model_validate(sections) if has_recipe else None)
    assert (source.origin, source.base, "base model" in warning) == ("org/bot", None, True)
    with pytest.raises(InputError, match="Cannot use the base model"):
        verify_deep(release, base=sections["source"]["base"])


def test_an_adapter_is_not_verified_without_its_base(release_factory, hub, verify_deep, monkeypatch):
    hub.push("org/bot", adapter_files())
    release = release_factory.release("Q4_K_M", source="org/bot")
    hub.private.add("org/m")
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(InputError, match="Cannot use the base model"):
        verify_deep(release)


def test_a_deep_verification_warns_of_other_weights_than_the_releases(release_factory, adapter, verify_deep, tmp_path):
    files = checkpoint_files()
    weights = files["model.safetensors"]
    base = str(write_files(tmp_path / "m", files | {"model.safetensors": weights[:-2] + b"\x01\x02"}))
    release = release_factory.release("Q4_K_M", source=adapter, recipe={"source": {"base": base}})
    assert verify_deep(release, str(adapter), base)[1] == []
    (warning,) = verify_deep(release, str(adapter))[1]  # its config names org/m
    assert warning.startswith("The weight files of org/m are not") and "--base" in warning
    later = write_files(adapter.with_name("checkpoint-1000"), adapter_files(factors(1)))
    (warning,) = verify_deep(release, str(later), base)[1]
    assert "--source" in warning
