"""A release starts the servers that `plan` showed, and no others."""

import pytest
import yaml

from quantship.flows.release import release
from quantship.serving import owned
from tests.support.fake_release import run_cli
from tests.support.releases import QUICK

RECIPE = {
    "variants": ["Q8_0"],
    "calibration": {"tokens": 1024},
    "evaluation": {"positions": 256},
    "gguf": {"imatrix": "none"},
    "gate": {"probes": "sky", "answer_tokens": 32, "transformers": False},
    "benchmark": QUICK["benchmark"] | {"streams": [2, 8], "prompt_lengths": [16, 64]},
    "serve": {
        "llama_cpp": {
            "args": ["-ctk q8_0"],
            "speculative": {"lookup": {"method": "ngram", "tokens": 3}},
            "profiles": {"default": {}, "lookup": {"speculative": "lookup", "required": False}},
        }
    },
}


@pytest.mark.real
@pytest.mark.long
def test_a_release_starts_exactly_the_planned_commands(llama, tiny, in_prefect, tmp_path, monkeypatch):
    def record(job, launch):
        _, _, path, *args = map(str, launch.command)
        variant = next(name for name in ("BF16", "Q8_0") if path.endswith(f"-{name}.gguf"))
        if (entry := (variant, args[: args.index("--alias")], dict(launch.env))) not in started:
            started.append(entry)
        return start_server(job, launch)

    started, start_server = [], owned.start_server
    monkeypatch.setattr(owned, "start_server", record)
    monkeypatch.setenv("QUANTSHIP_HOME", str(tmp_path / "home"))
    (recipe := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))
    planned = run_cli("plan", tiny["talking"], "--recipe", recipe, "--estimate", "--json").document["serve"]
    release(str(tiny["talking"]), str(recipe))
    assert started == [(each["variant"], each["args"], each["env"]) for each in planned]
    assert {(each["profile"], each["purpose"]) for each in planned} == {
        *((profile, "gate") for profile in ("default", "exact", "lookup")),
        *((profile, "benchmark") for profile in ("default", "lookup")),
    }
