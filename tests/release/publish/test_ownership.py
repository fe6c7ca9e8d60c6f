"""Publishing replaces and deletes only what the same source put in a repo."""

from dataclasses import replace

import pytest

from quantship.api.source_entry import FileEntry, SourceEntry
from quantship.core.errors import InputError
from quantship.pipeline.plan import make_plan
from quantship.recipe.model import SourceSettings
from quantship.release.assemble import assemble
from quantship.release.hub.access import check_can_publish
from quantship.source.checkpoint import fetch_checkpoint
from quantship.source.source import resolve_source
from tests.support.fake_release import CARD, GGUF, NVFP4, publish, published, run_cli, statuses, weights
from tests.support.files import checkpoint_files, write_files

pytestmark = pytest.mark.slow
HAND_MADE = {
    GGUF: {"README.md": b"Our words.", "m-Q4_K_M.gguf": b"by hand", "manifest.json": b'{"tool": "another"}'},
    NVFP4: {"config.json": b"{}", "model-00001-of-00002.safetensors": b"old", "LICENSE": b"Other terms."},
}


def check_before_building(source, *variants):
    check_can_publish(make_plan(str(source), quants=variants or ["Q4_K_M"]), "acme")


def trained(folder, step):
    return write_files(folder, checkpoint_files(step=step))


@pytest.mark.parametrize(("repo", "variant"), [(GGUF, "Q4_K_M"), (NVFP4, "NVFP4")])
def test_hand_made_files_are_listed_and_kept_until_replace_is_passed(release_factory, hub, repo, variant):
    head = hub.push(repo, HAND_MADE[repo] | {"notes.md": b"Not in the way."})
    hub.private.add(repo)
    early = run_cli("release", "org/m", "--quant", variant, "--publish", "acme")
    assert "model.safetensors" not in hub.downloads
    release = release_factory.release("Q4_K_M", "NVFP4")
    for result in (early, publish(release)):
        assert (result.status, "--replace" in result.stderr) == (2, True), result.stderr
        assert {name for name in hub.files(repo) if name in result.stderr} == HAND_MADE[repo].keys()
    assert (hub.heads[repo], hub.uploads, hub.heads.keys()) == (head, [], {"org/m", repo})
    assert statuses(publish(release, "--replace")) == ["committed", "committed"]
    assert (hub.files(repo)["notes.md"], run_cli("verify", repo).status) == (b"Not in the way.", 0)


def test_files_that_are_not_in_the_way_need_no_replace(release_factory, hub):
    hub.push(GGUF, {"m-Q8_0.gguf": b"by hand", "LICENSE": hub.files("org/m")["LICENSE"]})
    hub.private.add(GGUF)
    check_before_building("org/m")
    assert (publish(release_factory.release("Q4_K_M")).status, weights(hub)) == (0, ["m-Q4_K_M.gguf", "m-Q8_0.gguf"])


@pytest.mark.parametrize("recipe", [{}, {"publish": {"repos": {"GGUF": GGUF}}}])
@pytest.mark.parametrize(
    ("first", "second"), [("7/m", "8/m"), ("7/m", "org/m"), ("org/m", "7/m"), ("org/m", "other/m")]
)
def test_another_source_of_the_same_name_is_refused(release_factory, hub, tmp_path, first, second, recipe):
    hub.push("other/m", checkpoint_files(step=1))
    places = {name: trained(tmp_path / "runs" / name, int(name[0])) for name in ("7/m", "8/m")}
    first, second = places.get(first, first), places.get(second, second)
    publish(release_factory.release("Q2_K", source=first, **recipe))
    with pytest.raises(InputError, match=r"(?s)another source.*m-Q2_K\.gguf"):
        check_before_building(second)
    release = release_factory.release("Q4_K_M", source=second, seed=1, **recipe)
    assert (publish(release).status, weights(hub)) == (2, ["m-Q2_K.gguf"])
    assert (publish(release, "--replace").status, weights(hub)) == (0, ["m-Q4_K_M.gguf"])
    assert publish(release_factory.release("Q2_K", source=first, **recipe)).status == 2


def test_two_folders_of_one_commit_are_two_sources(release_factory, hub):
    files = {f"{step}/{name}": data for step in (1, 2) for name, data in checkpoint_files(step=step).items()}
    hub.push("org/m", files)
    recipe = {"publish": {"repos": {"GGUF": GGUF}}}
    publish(release_factory.release("Q2_K", source="org/m/1", **recipe))
    assert publish(release_factory.release("Q4_K_M", source="org/m/2", **recipe)).status == 2


def test_a_local_folder_that_was_trained_further_updates_its_repo(release_factory, hub, tmp_path):
    publish(release_factory.release("Q2_K", source=trained(tmp_path / "m", 1)))
    check_before_building(trained(tmp_path / "m", 2))
    assert publish(release_factory.release("Q4_K_M", source=tmp_path / "m", seed=1)).status == 0
    assert weights(hub) == ["m-Q4_K_M.gguf"]


def test_the_checkpoints_of_a_watched_folder_update_one_repo(release_factory, hub, tmp_path):
    for step in (1, 2):
        store, evidence, outcomes = release_factory.measure(
            "Q2_K", source=trained(tmp_path / f"{step}/m", step), seed=step
        )
        source = replace(evidence.checkpoint.source, watched_folder=str(tmp_path))
        evidence = replace(evidence, checkpoint=replace(evidence.checkpoint, source=source))
        assert statuses(publish(assemble(store, evidence, outcomes))) == ["committed"]


def test_a_copy_of_the_same_model_joins_the_repo_and_the_original_can_still_update_it(release_factory, hub, tmp_path):
    publish(release_factory.release("Q2_K"))
    copy = write_files(tmp_path / "m", checkpoint_files())
    check_before_building(copy)
    publish(release_factory.release("Q4_K_M", source=copy))
    assert (weights(hub), "LICENSE" in hub.files(GGUF)) == (["m-Q2_K.gguf", "m-Q4_K_M.gguf"], True)
    hub.push("org/m", checkpoint_files(step=2))
    assert (publish(release_factory.release("Q5_K_M")).status, weights(hub)) == (0, ["m-Q5_K_M.gguf"])


@pytest.mark.parametrize(
    "edit",
    [{"README.md": CARD + b"New words."}, {"LICENSE": b"New terms.", "NOTICE": b"Thanks."}, {"modeling.py": b""}],
)
def test_a_commit_that_leaves_the_model_alone_keeps_the_other_variants(release_factory, hub, edit):
    publish(release_factory.release("Q5_K_M"))
    hub.push("org/m", hub.files("org/m") | edit)
    store, evidence, outcomes = release_factory.measure("Q4_K_M")
    evidence = replace(
        evidence, checkpoint=fetch_checkpoint(store, resolve_source("org/m", SourceSettings(allow_code=True)))
    )
    assert publish(assemble(store, evidence, outcomes)).status == 0
    assert weights(hub) == ["m-Q4_K_M.gguf", "m-Q5_K_M.gguf"]
    assert hub.files(GGUF)["LICENSE"] == hub.files("org/m")["LICENSE"]


def test_an_edit_on_the_hub_stops_the_next_release_and_survives_a_withdrawal(release_factory, hub):
    publish(release_factory.release("Q2_K", "Q5_K_M"))
    hub.push(GGUF, hub.files(GGUF) | {"README.md": b"Our words.", "m-Q5_K_M-00001-of-00002.gguf": b"ours"})
    with pytest.raises(InputError, match=r"(?s)added or edited.*README\.md"):
        check_before_building("org/m")
    assert (publish(release_factory.release("Q4_K_M")).status, hub.files(GGUF)["README.md"]) == (2, b"Our words.")
    assert run_cli("withdraw", GGUF, "Q2_K").status == 0
    assert {b"Our words.", b"ours"} <= set(hub.files(GGUF).values())


def test_a_file_that_arrives_during_the_upload_is_not_overwritten(release_factory, hub):
    hub.faults["upload"].append(lambda: hub.push(GGUF, {"README.md": b"Our words."}))
    assert (publish(release_factory.release("Q4_K_M")).status, hub.files(GGUF)) == (2, {"README.md": b"Our words."})


def test_neither_the_access_check_nor_a_rejected_release_creates_a_repo(release_factory, hub):
    check_before_building("org/m", "Q4_K_M", "NVFP4")
    assert publish(release_factory.release("Q4_K_M", "NVFP4", failing={"NVFP4": "kld"})).status == 1
    assert hub.heads.keys() == {"org/m", GGUF}


def fine_grained(name, permission):
    scope = {"entity": {"type": "org", "name": name}, "permissions": [permission]}
    return {"auth": {"accessToken": {"role": "fineGrained", "fineGrained": {"scoped": [scope]}}}}


@pytest.mark.parametrize(
    ("whoami", "owner", "expected"),
    [
        ({}, "acmee", "Did you mean acme?"),
        ({"orgs": [{"name": "acme", "roleInOrg": "read"}]}, "acme", "cannot create acme/m-GGUF"),
        (fine_grained("acme", "repo.content.read"), "acme", "cannot create acme/m-GGUF"),
        (fine_grained("Acme", "repo.write") | {"orgs": []}, "acme", None),
        ({}, "releaser", None),
    ],
)
def test_the_right_to_create_a_repo_is_checked_without_creating_it(release_factory, hub, whoami, owner, expected):
    hub.whoami, plan = whoami, make_plan("org/m", quants=["Q4_K_M"])
    if expected:
        with pytest.raises(InputError, match=expected):
            check_can_publish(plan, owner)
    else:
        check_can_publish(plan, owner)
    assert (hub.requests["whoami"], list(hub.heads)) == (1, ["org/m"])


@pytest.mark.parametrize("recipe", [{}, {"publish": {"ship": "all"}}])
def test_a_published_file_that_fails_later_no_longer_shows_as_a_pass(release_factory, hub, recipe):
    def row():
        return next(
            line for line in hub.files(GGUF)["README.md"].decode().splitlines() if line.startswith("| [Q4_K_M]")
        )

    publish(release_factory.release("Q4_K_M", **recipe))
    assert "| pass |" in row()
    for _ in range(2):
        result = publish(release_factory.release("Q4_K_M", failing={"Q4_K_M": "loop"}, **recipe))
        assert (result.status, len(hub.history[GGUF]), weights(hub)) == (1, 2, ["m-Q4_K_M.gguf"]), result.stderr
    assert ("pass" in row(), "fails in llama.cpp on cpu" in row()) == (False, True)
    assert (published(hub)["variants"][1]["known_issues"][0]["check"], run_cli("verify", GGUF).status) == ("loop", 0)
    publish(release_factory.release("Q4_K_M", benchmark={"repeats": 5}, **recipe))
    assert "| pass |" in row()


def test_two_folders_that_began_as_copies_are_two_sources_once_they_differ(release_factory, hub, tmp_path):
    for run in ("7", "8"):
        assert publish(release_factory.release("Q2_K", source=trained(tmp_path / run / "m", 0))).status == 0
    assert publish(release_factory.release("Q4_K_M", source=trained(tmp_path / "7" / "m", 7), seed=7)).status == 0
    result = publish(release_factory.release("Q5_K_M", source=trained(tmp_path / "8" / "m", 8), seed=8))
    assert (result.status, weights(hub)) == (2, ["m-Q4_K_M.gguf"])


def test_two_ggufs_of_one_repo_are_two_sources():
    def origin(name):
        files = (FileEntry(path=name, size_bytes=1, sha256=""),)
        return SourceEntry(name="m", repo="org/m", commit="abc", files=files).origin

    assert origin("small-BF16.gguf") != origin("large-BF16.gguf") == origin("large-BF16-00001-of-00002.gguf")


def test_an_edit_on_the_hub_survives_a_restore(release_factory, hub):
    publish(release_factory.release("Q2_K"))
    publish(release_factory.release("Q4_K_M"))
    hub.push(GGUF, hub.files(GGUF) | {"README.md": b"Our words."})
    assert run_cli("withdraw", GGUF, "--restore").status == 0
    assert (weights(hub), b"Our words." in hub.files(GGUF).values()) == (["m-Q2_K.gguf"], True)
