"""Checkpoints as people save them, and as they spoil them, before the real toolchains."""

import codecs
import json
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest

from quantship.corpus.text import gather_documents, render_corpus
from quantship.errors import InputError
from quantship.plan.ask import ask_llama_cpp, is_worth_asking
from quantship.plan.request import make_request
from quantship.plan.sizes import make_plan
from quantship.process import tool_environment
from quantship.source.checkpoint import obtain
from quantship.source.tensors import read_entries
from tests.support.files import safetensors
from tests.support.zoo_small import write_small_model

pytestmark = pytest.mark.real
STATIC = {"calibration": {"tokens": 1024}, "evaluation": {"positions": 511}, "gate": {"depth": "static"}}


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.fixture(scope="module")
def untidy(llama, tiny, tmp_path_factory):
    """A Nemotron, whose code the converter trusts, as pickles and with marks. Its code leaves a file if it runs."""
    folder = shutil.copytree(tiny["nemotron-h"], tmp_path_factory.mktemp("mes modèles") / "tiny-nemotron-h")
    command = [llama.python, Path(__file__).with_name("resave.py"), folder / "model.safetensors", folder]
    subprocess.run(command, env=tool_environment(), check=True)
    (folder / "model.safetensors").unlink()
    (folder / "own.py").write_text(f"open({str(folder.parent / 'sprung')!r}, 'w').close()")
    classes = {"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M", "AutoTokenizer": ["own.T", "own.T"]}
    for name in ("config.json", "tokenizer_config.json"):
        edit(folder / name, lambda config: config | {"auto_map": classes})
    for path in folder.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    return folder


def test_pickles_and_marks_give_the_clean_sources_files_and_no_step_runs_its_code(session, tiny, untidy):
    before = {path.name: path.read_bytes() for path in untidy.iterdir()}
    recipe = STATIC | {"tuning": {"rounding": False}}
    result = session.release(untidy, "--quant", "BF16,Q4_0,NVFP4,tuned:Q8_0", recipe=recipe)
    assert result.status == 0, result.stderr
    assert not (untidy.parent / "sprung").exists()
    assert {path.name: path.read_bytes() for path in untidy.iterdir()} == before
    assert {file["path"] for file in result.document["source"]["files"]} == before.keys() - {"own.py"}
    assert json.loads(Path(result.variants["NVFP4"]["path"], "tokenizer.json").read_text())
    clean = session.release(tiny["nemotron-h"], "--quant", "BF16", recipe=recipe)
    assert result.variants["BF16"]["files"] == clean.variants["BF16"]["files"]
    plan = session.run("plan", untidy, "--quant", "BF16,Q4_0", "--json").document
    for variant in plan["variants"]:
        assert variant["size_bytes"] == pytest.approx(result.variants[variant["name"]]["size_bytes"], rel=0.001)


@pytest.fixture
def laguna(tiny, tmp_path):
    return shutil.copytree(tiny["laguna"], tmp_path / "m")


@pytest.mark.parametrize(
    ("name", "keys", "words"),
    [
        ("config.json", {"architectures": ["NovelForCausalLM"]}, "does not know the architecture NovelForCausalLM"),
        ("config.json", {"quantization_config": {"quant_method": "bitsandbytes"}}, "quantized already.*bitsandbytes"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Whitespace"}}, "does not know the pre-tokenizer"),
    ],
)
def test_llama_cpp_says_what_it_would_refuse(llama, store, laguna, name, keys, words):
    edit(laguna / name, lambda content: content | keys)
    if name == "tokenizer.json":
        edit(laguna / "tokenizer_config.json", lambda config: config | {"tokenizer_class": "PreTrainedTokenizerFast"})
    request = make_request(str(laguna), quants=["Q4_0"])
    assert is_worth_asking(llama, request.source) == (name == "config.json")
    with pytest.raises(InputError, match=words):
        make_plan(request, ask=partial(ask_llama_cpp, store, llama))


def test_a_toolchain_that_is_built_adds_its_word_to_the_other_problems(llama, laguna):
    edit(laguna / "config.json", lambda config: config | {"architectures": ["NovelForCausalLM"]})
    with pytest.raises(InputError, match=r"2 problems.\n.*absent.txt.*\n.*architecture NovelForCausalLM"):
        make_request(str(laguna), quants=["Q4_0"], calibration="absent.txt")


def test_a_key_that_the_converter_needs_is_named(llama, store, laguna):
    edit(laguna / "config.json", lambda config: {key: config[key] for key in config.keys() - {"num_hidden_layers"}})
    with pytest.raises(InputError, match=r"config.json lacks .*'num_hidden_layers'"):
        make_plan(make_request(str(laguna), quants=["Q4_0"]), ask=partial(ask_llama_cpp, store, llama))


def test_a_vision_tower_is_tried_as_well(llama, store, laguna):
    edit(laguna / "config.json", lambda config: config | {"vision_config": {"hidden_size": 8}})
    with pytest.raises(InputError, match=r"vision part of the architecture.*\n.*gguf.projector"):
        make_plan(make_request(str(laguna), quants=["Q4_0"]), ask=partial(ask_llama_cpp, store, llama))


def test_a_ggufs_pre_tokenizer_must_be_known(llama, store, tmp_path):
    path = write_small_model(tmp_path / "m.gguf")
    path.write_bytes(path.read_bytes().replace(b"smollm", b"novels"))
    with pytest.raises(InputError, match=r"does not know the pre-tokenizer novels of m\.gguf"):
        make_plan(make_request(str(path), quants=["Q4_0"]), ask=partial(ask_llama_cpp, store, llama))


def test_a_tokenizer_that_is_only_code_needs_the_recipes_word(llama, store, laguna):
    (laguna / "tokenizer.json").rename(laguna / "own.tiktoken")
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    edit(laguna / "tokenizer_config.json", lambda config: config | own)
    with pytest.raises(InputError, match=r"own Python.*\n.*source.allow_code"):
        make_plan(make_request(str(laguna), quants=["Q4_0"]), ask=partial(ask_llama_cpp, store, llama))


def test_a_promised_mtp_head_must_be_there(llama, store, tiny, tmp_path):
    folder = shutil.copytree(tiny["nemotron-h"], tmp_path / "m")
    entries = read_entries(make_request(str(folder)).source)
    kept = {name: list(entry.shape) for name, entry in entries.items() if not name.startswith("mtp")}
    (folder / "model.safetensors").write_bytes(safetensors(kept))
    with pytest.raises(InputError, match="promises an MTP head in num_nextn_predict_layers"):
        make_plan(make_request(str(folder), quants=["Q4_0"]), ask=partial(ask_llama_cpp, store, llama))


def test_a_template_that_never_ends_is_stopped(llama, store, laguna):
    (laguna / "chat_template.jinja").write_text("{% for a in range(99999) %}" * 3 + "{% endfor %}" * 3)
    request = make_request(str(laguna))
    with pytest.raises(InputError, match="chat template of m was stopped after 10 s"):
        render_corpus(
            store, llama, obtain(store, request.source), request.recipe, gather_documents(store, request.recipe)
        )
