"""A GGUF as the source."""

import shutil
from pathlib import Path

import pytest

from quantship.api.source_entry import SourceEntry
from quantship.core.errors import InputError
from quantship.pipeline.estimate.sizes import estimate_release
from quantship.pipeline.plan import make_plan
from quantship.recipe.model import SourceSettings
from quantship.serving.server import read_source_template
from quantship.source import gguf
from quantship.source.checkpoint import fetch_checkpoint
from quantship.source.gguf_header import read_header
from quantship.source.source import resolve_source
from quantship.source.tensors import read_shapes
from tests.support.releases import QUICK
from tests.support.small_model import TEMPLATE, small_tensors, write_small_model

SHAPES = {name: values.shape for name, values in small_tensors().items()}


def resolve(text):
    return resolve_source(str(text), SourceSettings())


def test_a_gguf_source_is_named_without_its_type_and_ignores_other_files(tmp_path):
    (tmp_path / "LICENSE").write_text("Of something else.")
    source = resolve(path := write_small_model(tmp_path / "mon modèle.bf16.gguf"))
    assert (source.name, source.pinned, list(source.files)) == ("mon modèle", str(path), [path.name])
    assert (source.context_tokens, read_shapes(source)) == (4096, SHAPES)


def test_a_split_gguf_on_the_hub_is_planned_from_headers_and_only_its_parts_are_downloaded(
    hub, store, tmp_path, monkeypatch
):
    monkeypatch.setattr(gguf, "_HEADER_BYTES", (100, 1 << 20))
    write_small_model(tmp_path / "m-BF16.gguf", split_max_tensors=8)
    parts = {f"BF16/{path.name}": path.read_bytes() for path in sorted(tmp_path.glob("*.gguf"))}
    first, *_, last = parts
    commit = hub.push("org/m-GGUF", parts | {"BF16/LICENSE": b"Terms.", "m-Q2_K.gguf": b"other"})
    source = resolve(f"https://huggingface.co/org/m-GGUF/blob/main/{last}")
    assert read_shapes(source) == SHAPES
    checkpoint = fetch_checkpoint(store, source)
    assert set(checkpoint.sha256) == {"LICENSE", *(Path(name).name for name in parts)}
    assert SourceEntry.of_checkpoint(checkpoint).pinned == source.pinned == f"org/m-GGUF/{first}@{commit}"
    with pytest.raises(InputError, match=f"as in org/m-GGUF/{first}"):
        resolve("org/m-GGUF")


def test_a_gguf_sources_chat_template_is_read_from_its_header_alone(tmp_path, monkeypatch):
    path = write_small_model(tmp_path / "m.gguf")
    monkeypatch.setattr(gguf, "_HEADER_BYTES", (read_header(path).tensors[0].offset,))
    assert read_source_template(resolve(path)) == TEMPLATE
    assert estimate_release(make_plan(str(path))).hours > 0


def test_a_gguf_source_gives_only_gguf_variants(tmp_path):
    path = str(write_small_model(tmp_path / "m.gguf"))
    plan = estimate_release(make_plan(path))
    assert [skipped.name for skipped in plan.skipped] == ["NVFP4"]
    assert all(variant.memory_bytes > variant.size_bytes for variant in plan.variants)
    with pytest.raises(InputError, match=r"NVFP4 needs a Hugging Face checkpoint, but m\.gguf is a GGUF"):
        make_plan(path, quants=["NVFP4"])


@pytest.mark.parametrize(
    ("kind", "name", "spoil", "words"),
    [
        ("Q8_0", "m.gguf", bytes, "m.gguf is quantized already: it has Q8_0"),
        ("BF16", "m.gguf", lambda data: data[:-1000], "m.gguf is cut short, at"),
        ("BF16", "m.gguf", lambda data: data[:100], "header is cut short"),
        ("BF16", "m.gguf", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("BF16", "m.gguf", lambda data: data.replace(b"ggml.tokens", b"ggml.tokenz"), "has no tokenizer"),
        ("BF16", "m-00001-of-00002.gguf", bytes, "lacks m-00002-of-00002.gguf"),
    ],
)
def test_a_file_that_cannot_be_a_source_is_refused(tmp_path, kind, name, spoil, words):
    path = write_small_model(tmp_path / name, kind)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(InputError, match=words):
        resolve(path)


@pytest.mark.real
@pytest.mark.long
def test_a_bf16_file_gives_the_tensors_that_its_checkpoint_gives(default_release, session, llama, tmp_path):
    def data(result):
        path = Path(result.variants["Q4_K_M"]["path"])
        return path.read_bytes()[read_header(path).tensors[0].offset :]

    path = shutil.copy(session.prepare(llama)[1].path, tmp_path / "smol-BF16.gguf")
    before = path.stat()
    result = session.release(path, "--quant", "Q4_K_M", recipe=QUICK)
    assert result.status == 0, result.stderr
    assert (path.stat().st_ctime_ns, path.stat().st_nlink) == (before.st_ctime_ns, 1)
    assert data(result) == data(default_release)
    assert result.variants["Q4_K_M"]["fidelity"]["kld"] == default_release.variants["Q4_K_M"]["fidelity"]["kld"]
    assert "license: apache-2.0" in (result.folder / "README.md").read_text()
    (planned,) = session.run("plan", path, "--quant", "Q4_K_M", "--json").document["variants"]
    assert planned["size_bytes"] == pytest.approx(result.variants["Q4_K_M"]["size_bytes"], rel=0.001)
