import json
import re

import jsonschema
import pytest
import yaml
from typer.testing import CliRunner

from quantship.cli.main import app
from quantship.recipe.load import built_in_recipes, load_recipe, recipe_schema

SCHEMA = json.loads(recipe_schema())


def test_init_writes_the_default_recipe_and_every_commented_line_works(tmp_path):
    assert CliRunner().invoke(app, ["init", str(tmp_path)]).exit_code == 0
    path = tmp_path / "recipe.yaml"
    first, _, rest = path.read_text().partition("\n")
    assert json.loads((tmp_path / first.rpartition("=")[2]).read_text()) == SCHEMA
    assert load_recipe(str(path)) == load_recipe()
    path.write_text(everything := re.sub(r"(?m)^# ", "", rest))
    jsonschema.validate(yaml.safe_load(everything), SCHEMA)
    assert load_recipe(str(path)).repair.tries == 2
    assert (CliRunner().invoke(app, ["init", str(path)]).exit_code, path.read_text()) == (2, everything)


def test_the_schema_accepts_the_same_recipes_as_the_loader(tmp_path):
    loose = "variants: q4, nvfp4\nserve:\ntuning: {memory: 24 GiB}\ngguf: {imatrix: no}\npublish: {licence: MIT}"
    loose += "\ngate: {depth: Quick}"
    (tmp_path / "loose.yaml").write_text(loose)
    validator = jsonschema.Draft202012Validator(SCHEMA)
    for path in (tmp_path / "loose.yaml", *built_in_recipes().values()):
        assert (list(validator.iter_errors(yaml.safe_load(path.read_text()))), load_recipe(str(path)).version) == (
            [],
            1,
        )


@pytest.mark.parametrize(
    "text", ["varaints: [Q4]", "gate: {depth: deep}", "serve: {vllm: {arg: []}}", "evals: {margn: 1%}"]
)
def test_the_schema_marks_mistakes(text):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(text), SCHEMA)
