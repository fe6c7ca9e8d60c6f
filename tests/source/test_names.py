from pathlib import Path

import pytest

from quantship.api.source_entry import SourceEntry
from quantship.core.errors import InputError
from quantship.pipeline.plan import make_plan
from quantship.source.names import identify_run, name_local_source
from tests.support.fake_release import run_cli
from tests.support.files import checkpoint_files, write_files


@pytest.mark.parametrize(
    ("path", "name"),
    [
        *(
            (f"/data/runs/support-bot/{last}", "support-bot")
            for last in (
                "checkpoint-500",
                "final",
                "merged_16bit",
                "outputs/lora_model",
                "global_step_40/actor/hf",
                "best",
            )
        ),
        ("/data/runs/My Bot (v2)/checkpoint-1", "My-Bot-v2"),
        ("/data/runs/run-7/checkpoint-1", "run-7"),
        ("/data/runs/llama-merged", "llama-merged"),
        ("/home/alice/outputs/checkpoint-500", "outputs"),
        ("/data/media/bot/final", "bot"),
        ("/data/proj/run-8", "run-8"),
        ("/data/proj/run-16/checkpoint-5", "run-16"),
        ("/data/proj/merged_bf16", "proj"),
        ("/nfs/homes/alice/final", "final"),
        ("/home/alice/final", "final"),
        ("/tmp/checkpoint-500", "checkpoint-500"),
    ],
)
def test_a_generic_folder_takes_its_runs_name_but_never_a_users(path, name):
    assert name_local_source(Path(path)) == name


def test_two_runs_with_one_name_have_two_ids():
    paths = ("lora/checkpoint-5", "lora/final", "qlora/checkpoint-5", "lora/sft", "full/sft")
    step, final, *others = (identify_run(Path("/data/proj", path)) for path in paths)
    assert (step, len({step, *others})) == (final, 4)


def test_a_folder_named_model_is_generic_only_in_a_training_run(tmp_path):
    folder = write_files(tmp_path / "bot" / "model", checkpoint_files())
    assert name_local_source(folder) == "model"
    assert name_local_source(write_files(folder, {"training_args.bin": b""})) == "bot"


def test_the_option_overrides_the_recipe_and_plan_shows_the_name(tmp_path):
    folder = write_files(tmp_path / "bot" / "checkpoint-500", checkpoint_files())
    (recipe := tmp_path / "r.yaml").write_text("source: {name: from-recipe}")
    assert [make_plan(str(folder), str(recipe), name=name).source.name for name in (None, "own")] == [
        "from-recipe",
        "own",
    ]
    assert "Name: bot\n" in run_cli("plan", folder, "--estimate", "--quant", "Q8_0").stdout
    assert run_cli("plan", folder, "--estimate", "--quant", "Q8_0", "--name", "own", "--json").document["name"] == "own"


@pytest.mark.parametrize("name", ["", "acme/bot", "..", "my bot", "-bot", "b" * 97])
def test_an_invalid_name_is_refused(name):
    with pytest.raises(InputError, match="not a valid model name"):
        make_plan("org/m", name=name)


@pytest.mark.parametrize("is_local", [True, False])
def test_the_checkpoints_of_one_run_are_one_source_and_the_run_is_refused_with_their_list(hub, tmp_path, is_local):
    steps = ("checkpoint-500", "checkpoint-1000", "checkpoint-90")
    files = {f"{step}/{name}": data for step in steps for name, data in checkpoint_files().items()}
    hub.push("org/bot", files)
    run = write_files(tmp_path / "bot", files) if is_local else "org/bot"
    entries = [SourceEntry.of(make_plan(f"{run}/{step}").source, {}) for step in steps]
    assert {(entry.name, entry.origin) for entry in entries} == {("bot", entries[0].origin)}
    with pytest.raises(InputError, match=r"checkpoint-90, checkpoint-500, checkpoint-1000\.\n.*bot/checkpoint-1000"):
        make_plan(str(run))
