"""An export that is made one layer at a time equals the one that ModelOpt makes with the whole model in memory."""

import json
import subprocess
from pathlib import Path

import pytest

from quantship.core.files import sha256_file
from quantship.core.process import tool_environment
from quantship.core.store import Store
from quantship.core.toolchain import script_environment
from quantship.formats.modelopt.assemble import assemble
from quantship.formats.modelopt.layers import choose_layers
from quantship.recipe.model import ModelOptSettings, SourceSettings
from quantship.source.checkpoint import fetch_checkpoint
from quantship.source.source import resolve_source
from quantship.source.tensors import read_shapes
from tests.support.tiny import encoded_checkpoints

pytestmark = [pytest.mark.real, pytest.mark.long]

ALL = {"layers": "all"}
CASES = {
    "talking": ("NVFP4", ALL | {"kv_cache": "fp8"}),
    "deci": ("FP8", {}),
    "neox": ("NVFP4", {}),
    "nemotron-h": ("NVFP4", ALL | {"kv_cache": "fp8"}),
    "laguna": ("FP8", {}),
    "deep-laguna": ("NVFP4", ALL | {"scheme": "W4A16", "exclude": ["layers.1"]}),
    "granite-hybrid": ("NVFP4", ALL),
    "falcon-h1": ("FP8", {}),
    "mixtral": ("NVFP4", {}),
    "deepseek-v3": ("NVFP4", ALL),
    "lfm2": ("NVFP4", {}),
    "zamba2": ("NVFP4", ALL),
    "llama4": ("NVFP4", ALL),
    "qwen3-vl-moe": ("NVFP4", ALL),
    "mixtral mse": ("NVFP4", ALL | {"method": "mse"}),
    "talking four-over-six": ("NVFP4", ALL | {"method": "four-over-six"}),
    "talking awq-clip": ("NVFP4", ALL | {"method": "awq-clip"}),
    # Later layers would differ: in memory, their Hessians come from inputs that earlier layers' quantizers rounded.
    "mixtral local-hessian": ("NVFP4", {"method": "local-hessian", "exclude": ["layers.1"]}),
}


@pytest.fixture(scope="module")
def exported(modelopt, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers")
    encoded, store, checkpoints, jobs = encoded_checkpoints(folder / "in", modelopt), Store(folder / "home"), {}, []
    (text := folder / "text.txt").write_text(Path(__file__).read_text())
    for name, (variant, fields) in CASES.items():
        model = name.split()[0]
        source = resolve_source(str(tiny.get(model, encoded / model)), SourceSettings(allow_code=True))
        checkpoints[name], settings = fetch_checkpoint(store, source), ModelOptSettings(**{"method": "max"} | fields)
        layers = choose_layers(variant, source, read_shapes(checkpoints[name].on_disk), settings)
        request = settings.model_dump() | {"preset": layers.preset, "chunks": None}
        request |= {"allow_code": True, "memory": 1, **({"scheme": "W8A8"} if variant == "FP8" else {})}
        request["layout"] = dict.fromkeys(layers.units, request["scheme"])
        request["text"] = settings.scheme != "W4A16" and {"path": str(text), "chunk_tokens": 64, "most_chunks": 2}
        (folder / name).mkdir()
        jobs.append([str(checkpoints[name].folder), request, str(folder / name)])
    (folder / "jobs.json").write_text(json.dumps(jobs))
    with script_environment() as imports:
        command = [modelopt.python, Path(__file__).with_name("export_in_memory.py"), folder / "jobs.json"]
        subprocess.run(command, env=tool_environment(imports | {"HF_MODULES_CACHE": str(folder / "code")}), check=True)
    return folder, checkpoints


@pytest.mark.parametrize("name", CASES)
def test_every_file_has_the_same_bytes(exported, name):
    folder, checkpoints = exported
    hashes = []
    for way in ("layers", "memory"):
        assemble(checkpoints[name], folder / name / way, out := folder / name / f"{way}-assembled")
        hashes.append({path.name: sha256_file(path) for path in out.iterdir()})
    assert "model.safetensors" in hashes[0]
    assert hashes[0] == hashes[1]
