import json

from quantship.formats.gguf.convert import drop_tensors
from quantship.source.safetensors_file import read_tensors
from tests.support.files import safetensors, write_files


def test_masks_are_dropped_from_the_staged_files_and_the_source_stays_as_it_is(tmp_path):
    shards = {"a.safetensors": {"h.0.attn.bias": [4, 4], "h.0.attn.c_attn.bias": [4]}, "b.safetensors": {"wte": [8, 4]}}
    files = {name: safetensors(shapes) for name, shapes in shards.items()}
    weight_map = {tensor: name for name, shapes in shards.items() for tensor in shapes}
    files["model.safetensors.index.json"] = json.dumps({"weight_map": weight_map}).encode()
    source, staged = write_files(tmp_path / "source", files), tmp_path / "staged"
    staged.mkdir()
    for name in files:
        (staged / name).symlink_to(source / name)
    drop_tensors(staged, (".attn.bias",))
    kept, given = (read_tensors(folder.glob("*.safetensors")) for folder in (staged, source))
    index = json.loads((staged / "model.safetensors.index.json").read_bytes())
    assert kept.keys() == index["weight_map"].keys() == {"h.0.attn.c_attn.bias", "wte"}
    assert all(tensor.equals(given[name]) for name, tensor in kept.items())
    assert {name: (source / name).read_bytes() for name in files} == files
