"""Joins fake measurements of several targets, sent through the shared store, into one release."""

from dataclasses import replace

import pytest

from quantship.core.errors import QuantshipError, ToolError, UnsupportedError
from quantship.core.machine import Gpu
from quantship.core.store import Store
from quantship.manifest.local import open_release
from quantship.pipeline.decide import apply_all_requirements
from quantship.pipeline.outcome import Outcome
from quantship.release.assemble import assemble
from quantship.release.verify import verify_folder
from quantship.service.report import Measured, Report, gather_reports
from quantship.service.shared_store import SharedStore
from quantship.tasks.events import classify_result, make_release_events

pytestmark = pytest.mark.slow
NAMES = ("Q4_K_M", "Q2_K", "NVFP4")


@pytest.fixture
def release_of(release_factory, tmp_path):
    """Each target is given its options for the release_factory, and under `change` a function of its outcomes."""

    def make(recipe=None, **targets):
        shared, by_target = SharedStore(str(tmp_path / "shared")), {}
        for target, options in targets.items():
            change = options.pop("change", lambda outcomes: outcomes)
            store, evidence, outcomes = release_factory.measure(*NAMES, target=target, **options, **(recipe or {}))
            measured = Measured.of(store, shared, evidence, change(outcomes), leads=not by_target)
            machine = measured.machine.model_copy(update={"gpus": (Gpu(name=target, memory_bytes=1),)})
            shared.write(target, Report(measured=measured.model_copy(update={"machine": machine})))
            by_target[target] = shared.read(target, Report).measured
        coordinator = Store(tmp_path / "coordinator")
        evidence, outcomes = gather_reports(coordinator, shared, evidence.plan, by_target)
        return assemble(coordinator, evidence, apply_all_requirements(evidence.plan, outcomes))

    return make


def statuses(release):
    return {entry.name: entry.status for entry in release.manifest.variants}


def test_a_run_on_the_cpu_of_a_gpu_machine_is_not_shown_with_its_gpu(release_of):
    release = release_of(h100={}, cpu={})
    lines = (release.folder / "README.md").read_text().splitlines()
    (line,) = (line for line in lines if "Machine for cpu" in line)
    assert line.rstrip(".").endswith((" core", " cores"))


def test_one_release_has_the_runs_of_every_target_and_the_machine_of_each(release_of, tmp_path):
    release = release_of(h100={"parts": 2}, a100={"parts": 2})
    manifest = release.manifest
    assert (classify_result(release), [entry.name for entry in manifest.released]) == ("Passed", list(NAMES))
    for entry in manifest.variants:
        assert [(r.target, manifest.machine_of(r).gpus[0].name) for r in entry.runs] == [("h100",) * 2, ("a100",) * 2]
    assert [
        verify_folder(each.path, each.manifest) for each in open_release(tmp_path / "coordinator", manifest.release)
    ] == [[], []]
    card = (release.folder / "README.md").read_text()
    assert all(words in card for words in ("Tokens/s on h100", "Tokens/s on a100", "Machine for a100", "apache-2.0"))
    # A baseline that is not released is known by its hash alone.
    assert (len(manifest.variants[0].files), list((tmp_path / "coordinator").rglob("*BF16.gguf"))) == (1, [])
    assert [notice.kind for notice in make_release_events(release)] == ["release.passed"]


def test_a_rejection_on_one_target_rejects_the_variant_and_names_the_target(release_of):
    release = release_of(h100={}, a100={"failing": {"Q2_K": "loop"}})
    assert statuses(release) == {"BF16": "passed", "Q4_K_M": "passed", "Q2_K": "rejected", "NVFP4": "passed"}
    assert (classify_result(release), [path.name for path in release.folder.glob("m-*")]) == (
        "Rejected",
        ["m-Q4_K_M.gguf"],
    )
    (notice,) = make_release_events(release)
    assert (notice.event, notice.variant, notice.target) == ("quantship.variant.rejected", "Q2_K", "a100")
    assert (notice.finding.check, notice.blame, "on a100" in notice.message) == ("loop", "unknown", True)


def test_no_variant_is_released_if_the_baseline_fails_on_one_target(release_of):
    def unbuilt(outcomes):
        return [outcomes[0], *(Outcome(name, not_built_because="The BF16 baseline did not pass.") for name in NAMES)]

    release = release_of(h100={}, a100={"failing": {"BF16": "loop"}, "change": unbuilt})
    assert (statuses(release), release.manifest.released) == (
        {"BF16": "rejected"} | dict.fromkeys(NAMES, "not built"),
        [],
    )
    assert release.manifest.variants[1].findings[-1].message == "The BF16 baseline did not pass on a100."


@pytest.mark.parametrize(("kind", "status"), [(UnsupportedError, "passed"), (ToolError, "error")])
def test_an_unsupported_format_on_one_target_is_skipped_but_a_crash_fails_the_variant(release_of, kind, status):
    def without_nvfp4(outcomes):
        return [*outcomes[:-1], replace(outcomes[-1], runs=(), error=kind("No repack.", "Use vLLM."))]

    release = release_of(h100={}, cpu={"change": without_nvfp4})
    notes = [note.check for note in release.manifest.variants[-1].not_run]
    assert (statuses(release)["NVFP4"], "gate on cpu" in notes) == (status, status == "passed")


@pytest.mark.parametrize(("required", "status"), [(["h100", "a100"], "passed"), (["h100", "b200"], "rejected")])
def test_required_targets_are_met_by_all_workers_together(release_of, required, status):
    release = release_of(
        {"targets": ["h100", "a100", "b200"], "gate": {"required_targets": required}}, h100={}, a100={}
    )
    assert (statuses(release)["Q4_K_M"], release.manifest.targets_not_measured) == (status, ("b200",))


def test_a_report_about_files_with_other_hashes_is_refused(release_of):
    with pytest.raises(QuantshipError, match="Q4_K_M files that the worker for a100 tested differ"):
        release_of(h100={}, a100={"seed": 1})
