"""Assembling an export around ModelOpt's output, on synthetic tensors."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from quantship.core.errors import BadArtifactError
from quantship.core.files import sha256_file
from quantship.core.step import StoredFile
from quantship.formats.gguf import convert
from quantship.formats.modelopt import build
from quantship.formats.modelopt.assemble import assemble
from quantship.formats.modelopt.audit.weights import compare_weights
from quantship.formats.modelopt.export import Export, read_headers
from quantship.recipe.model import Recipe, SourceSettings
from quantship.source.checkpoint import fetch_checkpoint
from quantship.source.files import INDEX
from quantship.source.source import resolve_source
from tests.support.files import checkpoint_files, safetensors, write_files

EMBEDDING, HEAD, MTP = "model.embed_tokens.weight", "lm_head.weight", "mtp.norm.weight"
SHARD = "model-00001-of-00001.safetensors"


def weights(shapes, has_index):
    if not has_index:
        return {"model.safetensors": safetensors(shapes)}
    return {SHARD: safetensors(shapes), INDEX: json.dumps({"weight_map": dict.fromkeys(shapes, SHARD)}).encode()}


@pytest.fixture
def assembled(store, tmp_path):
    def run(source, raw, **settings):
        folder = write_files(tmp_path / "source", {"config.json": b"{}", **source})
        checkpoint = fetch_checkpoint(store, resolve_source(str(folder), SourceSettings(**settings)))
        section = {"quant_algo": "FP8"}
        configs = {"config.json": {"quantization_config": section}, "hf_quant_config.json": {"quantization": section}}
        write_files(tmp_path / "raw", raw | {name: json.dumps(value).encode() for name, value in configs.items()})
        assemble(checkpoint, tmp_path / "raw", tmp_path / "export")
        files = {p.name: StoredFile(p, p.stat().st_size, sha256_file(p)) for p in (tmp_path / "export").iterdir()}
        return checkpoint, Export("model", "FP8", tmp_path / "export", files)

    return run


def faults(checkpoint, export):
    activity = SimpleNamespace(advance=lambda _: None)
    return [fault.subject for fault in compare_weights(read_headers(export), checkpoint, activity)]


@pytest.mark.parametrize("extra_files", [[], ["mtp.safetensors"]])
@pytest.mark.parametrize(("source_has_index", "shard_bytes"), [(True, 1), (True, 1000), (False, 1)])
def test_an_engine_finds_an_mtp_file_as_in_the_source(
    assembled, monkeypatch, extra_files, source_has_index, shard_bytes
):
    monkeypatch.setattr("quantship.formats.modelopt.assemble.SHARD_BYTES", shard_bytes)
    shapes = {EMBEDDING: [4, 4], HEAD: [4, 4]}
    source = weights(shapes, source_has_index) | {
        "mtp.safetensors": safetensors({MTP: [4], EMBEDDING: shapes[EMBEDDING]})
    }
    checkpoint, export = assembled(source, weights(shapes, False), extra_files=extra_files)
    assert MTP in read_headers(export).tensors
    assert faults(checkpoint, export) == []
    assert (MTP in json.loads((export.folder / INDEX).read_text())["weight_map"]) is not source_has_index


def test_the_conversion_to_gguf_does_not_see_an_mtp_file(store, tmp_path, monkeypatch):
    def list_files(job, _llama, view, name, **_options):
        (job.folder / name).write_text(" ".join(sorted(path.name for path in view.folder.iterdir())))

    monkeypatch.setattr(convert, "run_converter", list_files)
    folder = write_files(tmp_path / "source", checkpoint_files() | {"model-mtp.safetensors": safetensors({MTP: [4]})})
    checkpoint = fetch_checkpoint(store, resolve_source(str(folder), SourceSettings()))
    llama = SimpleNamespace(tree=SimpleNamespace(converter_digest=""), packages_key="")
    assert convert.convert(store, llama, checkpoint, Recipe()).path.read_text().split() == sorted(checkpoint_files())


@pytest.fixture
def in_three_shards(assembled, monkeypatch):
    monkeypatch.setattr("quantship.formats.modelopt.assemble.SHARD_BYTES", 64)
    shapes = {f"model.layers.{number}.norm.weight": [16] for number in (10, 9, 2, 1, 0)}
    parts = {f"part-{number}.safetensors": safetensors({name: [16]}) for number, name in enumerate(shapes)}
    return assembled(weights(shapes, False), parts)


def test_the_layers_files_become_shards_in_the_order_of_the_layers(in_three_shards, tmp_path):
    checkpoint, export = in_three_shards
    places = {int(name.split(".")[2]): tensor.path.name for name, tensor in read_headers(export).tensors.items()}
    assert places == {
        n: f"model-0000{shard}-of-00003.safetensors" for n, shard in {0: 1, 1: 1, 2: 2, 9: 2, 10: 3}.items()
    }
    assert faults(checkpoint, export) == []
    assert not list((tmp_path / "raw").glob("*.safetensors"))


def test_a_shard_missing_from_the_index_is_an_error(in_three_shards):
    _, export = in_three_shards
    index = json.loads((export.folder / INDEX).read_text())
    del index["weight_map"]["model.layers.10.norm.weight"]
    (export.folder / INDEX).write_text(json.dumps(index))
    with pytest.raises(BadArtifactError, match="does not list"):
        read_headers(export)


@pytest.mark.parametrize(("last_byte", "missing"), [(b"\0", []), (b"\1", [HEAD])])
def test_the_output_may_be_missing_only_where_it_is_the_embedding(assembled, last_byte, missing):
    source = {"model.safetensors": safetensors({EMBEDDING: [4, 4], HEAD: [4, 4]})[:-1] + last_byte}
    assert faults(*assembled(source, weights({EMBEDDING: [4, 4]}, False))) == missing


def test_free_memory_is_read_after_the_device_lock_is_taken(store, tmp_path, monkeypatch):
    free = [1]

    @contextmanager
    def wait_for_another_run(_uses_gpu):
        free.append(2)
        yield

    def report_memory(_job, _name, arguments, _env):
        raise LookupError(json.loads(arguments[1].read_text())["memory"])

    monkeypatch.setattr(build, "lock_all_devices", wait_for_another_run)
    monkeypatch.setattr(build, "free_memory_bytes", lambda: free[-1])
    recipe = Recipe(modelopt={"scheme": "W4A16", "method": "max"})
    checkpoint = fetch_checkpoint(
        store, resolve_source(str(write_files(tmp_path / "source", checkpoint_files())), recipe.source)
    )
    toolchain = SimpleNamespace(packages_key="", run_script=report_memory)
    with pytest.raises(LookupError, match="2"):
        build.quantize(store, toolchain, checkpoint, None, recipe, "NVFP4")
