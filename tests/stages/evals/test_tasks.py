"""The recipe's `evals`, the options that override it, and the files that a task depends on."""

import json
import shutil

import jsonschema
import pytest
import yaml

from quantship.core.errors import InputError
from quantship.pipeline.estimate.sizes import estimate_release
from quantship.pipeline.plan import read_request
from quantship.recipe.evals import EvalSettings
from quantship.recipe.load import load_recipe, recipe_schema
from quantship.service.job_spec import PackedRecipe
from quantship.service.shared_store import SharedStore
from quantship.stages.evals.stage import EvalsStage
from quantship.stages.evals.task_files import read_task_files
from quantship.stages.evals.tasks import check_tasks, list_files, list_tasks, read_catalog
from tests.support.files import checkpoint_files, write_files
from tests.support.gpus import gpu, simulate_gpus

ITEM = b'{"query": "Which is a colour?", "choices": ["Tuesday", "green"], "gold": 1}\n'
GROUP = {
    "tasks/group.yaml": b"group: mine\ntask: [first, {task: arc_easy}]",
    "tasks/first.yaml": b"include: _base\ntask: first",
    "tasks/_base": b"dataset_path: json\ndataset_kwargs: {data_files: {test: ../data/*.jsonl}}",
    "tasks/other.yaml": b"task: other",
    "data/a.jsonl": ITEM,
}


@pytest.fixture
def load(tmp_path):
    def load(text):
        write_files(tmp_path, {"recipe.yaml": text.encode(), "my items.jsonl": ITEM})
        return load_recipe(str(tmp_path / "recipe.yaml"))

    return load


def limits(settings):
    return {task.name: task.limit for task in list_tasks(settings)}


@pytest.mark.parametrize(
    "text",
    [
        "evals: piqa, gsm8k",
        "evals: [piqa, gsm8k]",
        "evals: {tasks: piqa gsm8k}",
        "evals:\n  tasks:\n    - piqa\n    - task: gsm8k",
    ],
)
def test_tasks_can_be_listed_in_several_ways_that_an_editor_accepts(load, text):
    assert list(limits(load(text).evals)) == ["piqa", "gsm8k"]
    jsonschema.validate(yaml.safe_load(text), json.loads(recipe_schema()))


@pytest.mark.parametrize("value", ["none", "off", "false", "[]", "{tasks: none}", "{tasks: no}"])
def test_tasks_can_be_switched_off(load, value):
    assert load(f"evals: {value}").evals.tasks == ()


def test_a_margin_is_a_percentage_or_a_fraction_and_never_guessed(load):
    settings = load("evals: {margin: 1%, margin_by_variant: {q2_k: 0.1}, tasks: [a, {task: b, margin: 0}]}").evals
    margins = [settings.margin_for(variant, task) for variant in ("Q4_K_M", "Q2_K") for task in settings.tasks]
    assert margins == [0.01, 0, 0.1, 0.1]
    with pytest.raises(InputError, match=r"line 1: evals\.margin: write a margin of two points as 2% or 0\.02"):
        load("evals: {margin: 2}")


def test_a_named_task_replaces_a_presets_and_the_option_overrides_every_limit(load):
    settings = load("evals: [quick, {task: gsm8k, limit: 7}, my items.jsonl]").evals
    assert limits(settings) == {"lambada_openai": 2000, "arc_easy": 1000, "gsm8k": 7, "my items": None}
    assert set(limits(settings.with_options(None, 20)).values()) == {20}
    assert limits(settings.with_options(["gsm8k,piqa"], None)) == {"gsm8k": 7, "piqa": None}


def test_settings_of_a_preset_reach_its_tasks_and_a_misspelt_one_is_refused(load):
    tasks = list_tasks(load("evals: [{task: quick, generation: {max_tokens: 9}}]").evals)
    assert [task.generation.max_gen_toks for task in tasks] == [9, 9, 9]
    with pytest.raises(InputError, match=r"max_token\. Did you mean"):
        load("evals: {tasks: [{task: gsm8k, generation: {max_token: 9}}]}")


def test_the_order_of_two_presets_does_not_matter(load):
    both = [limits(load(f"evals: {names}").evals) for names in ("quick, standard", "standard, quick")]
    assert both == [limits(load("evals: standard").evals)] * 2


def test_a_required_check_without_a_task_is_refused_before_the_build(load):
    with pytest.raises(InputError, match="no task is named"):
        EvalsStage().check_recipe(load("gate: {required_checks: evals}"))


def test_plan_knows_the_size_of_every_task_in_a_preset():
    catalog = read_catalog()
    assert {task.task for preset in catalog.presets.values() for task in preset} == set(catalog.sizes)


def test_a_published_recipe_has_no_path_of_a_task(load, tmp_path):
    public = load("evals: my items.jsonl").public()
    assert public["evals"]["tasks"][0]["task"] == "my items.jsonl" and str(tmp_path) not in json.dumps(public)
    assert "my items" not in json.dumps(load("evals: {task: my items.jsonl, name: support}").public())
    assert "evals" not in load("version: 1").public()


@pytest.mark.parametrize(
    ("files", "tasks", "message"),
    [
        ({}, ["absent.jsonl"], "is not a file"),
        ({"a/x.jsonl": ITEM, "b/x.jsonl": ITEM}, ["a/x.jsonl", "b/x.jsonl"], "Two tasks are called x"),
        ({"t.yaml": b"task: t\nprocess_docs: !function utils.f"}, ["t.yaml"], "evals.allow_code"),
        ({"t.yaml": b"task: t\ninclude: u.yaml", "u.yaml": b"x: !function os.system"}, ["t.yaml"], "evals.allow_code"),
        ({"t.yaml": b"task: t\ndataset_kwargs: {data_files: gone.jsonl}"}, ["t.yaml"], "do not exist: gone.jsonl"),
        ({"t.yaml": b"task: t\n\tx: 1"}, ["t.yaml"], "line 2: not valid YAML"),
        ({"t.yaml": b"dataset_path: json"}, ["t.yaml"], "no `task` or `group` key"),
    ],
)
def test_a_bad_file_is_refused_before_lm_eval_is_installed(tmp_path, monkeypatch, files, tasks, message):
    monkeypatch.chdir(write_files(tmp_path, files))
    with pytest.raises(InputError, match=message):
        check_tasks(EvalSettings().with_options(tasks, None))


def test_a_limit_without_a_task_is_refused():
    with pytest.raises(InputError, match="--eval-limit needs a task"):
        EvalSettings().with_options(None, 5)


def test_data_files_may_be_relative_to_the_working_directory_as_in_lm_eval(tmp_path, monkeypatch):
    task = b"task: t\ndataset_path: json\ndataset_kwargs: {data_files: data/a.jsonl}"
    monkeypatch.chdir(write_files(tmp_path, {"tasks/t.yaml": task, "data/a.jsonl": ITEM}))
    assert read_task_files(tmp_path / "tasks/t.yaml").data_folder == tmp_path


def test_a_worker_gets_every_file_that_a_task_depends_on(store, tmp_path):
    own = write_files(tmp_path / "own", GROUP | {"recipe.yaml": b"evals: [quick, tasks/group.yaml, data/a.jsonl]"})
    shared = SharedStore(str(tmp_path / "shared"))
    sent = PackedRecipe.pack(store, shared, load_recipe(str(own / "recipe.yaml"))).model_dump_json()
    shutil.rmtree(own)
    preset, group, items = PackedRecipe.model_validate_json(sent).unpack(store, shared).evals.tasks
    assert [path.name for path in list_files(group.path)] == ["group.yaml", "first.yaml", "_base", "a.jsonl"]
    assert (preset.task, items.path.read_bytes()) == ("quick", ITEM)


def test_plan_counts_the_tasks_that_will_run(tmp_path):
    source = str(write_files(tmp_path / "m", checkpoint_files()))

    def estimate_hours(*evals, limit=None, depth=None):
        request = read_request(source, "default", ["Q4_K_M"], None, depth, False, evals=evals, eval_limit=limit)
        return estimate_release(request.on_another_machine(machine)).hours_by_stage.get("evals", 0)

    with simulate_gpus() as machine:
        assert 0 == estimate_hours() < estimate_hours("quick", limit=10) < estimate_hours("quick")
        assert estimate_hours("quick") < estimate_hours("standard")
    with simulate_gpus(gpu("NVIDIA H100 80GB HBM3", 80)) as machine:
        assert estimate_hours() == estimate_hours("quick") > 0
        assert estimate_hours("none") == estimate_hours(depth="quick") == 0
