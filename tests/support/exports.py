"""ModelOpt exports of the tiny checkpoints, each built once, and editable copies for injecting faults."""

import json
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from quantship.core.files import sha256_file
from quantship.core.step import StoredFile
from quantship.core.store import Store
from quantship.corpus.documents import built_in_documents
from quantship.corpus.text import Corpus, gather_documents, render_corpus
from quantship.formats.modelopt.build import quantize
from quantship.formats.modelopt.export import Export
from quantship.recipe.model import Recipe
from quantship.registry import FORMATS
from quantship.source.checkpoint import Checkpoint, fetch_checkpoint
from quantship.source.safetensors_file import read_tensors
from quantship.source.source import resolve_source

MIN_TOKENS = 1024
# Each export pays for importing torch, so each case covers several settings.
CASES = {
    "w4a4": ("nemotron-h", "NVFP4", {"modelopt": {"layers": "all", "kv_cache": "fp8", "exclude": ["layers.3"]}}),
    "capped": ("nemotron-h", "NVFP4", {"modelopt": {"max_calibration_tokens": 3 * 512}}),
    "w4a16": (
        "deep-laguna",
        "NVFP4",
        {
            "modelopt": {
                "scheme": "W4A16",
                "method": "max",
                "layers": "all",
                "exclude": ["layers.1", "layers.3.*.k_proj"],
            }
        },
    ),
    "fp8": ("deci", "FP8", {"source": {"allow_code": True}}),
    "fp8 on prose": ("deci", "FP8", {"source": {"allow_code": True}}),
}


@dataclass(frozen=True)
class ExportCase:
    checkpoint: Checkpoint
    export: Export


def make_export(case, modelopt, tiny, settings=None) -> ExportCase:
    """The store beside the tiny checkpoints shares the work between test files."""
    model, variant, usual = CASES[case]
    store = Store(tiny[model].parent / "home")
    recipe = Recipe.model_validate({"variants": [variant], **(usual if settings is None else settings)})
    checkpoint = fetch_checkpoint(store, resolve_source(str(tiny[model]), recipe.source))
    corpus = narrow_corpus(store, modelopt, tiny)
    if case == "capped":
        corpus = replace(corpus, extended_calibration=replace(corpus.extended_calibration, chunks=3))
    if case == "fp8 on prose":
        corpus = replace(corpus, calibration=replace(corpus.extended_calibration, chunks=8))
    return ExportCase(checkpoint, quantize(store, modelopt, checkpoint, corpus, recipe, variant))


def narrow_corpus(store, modelopt, tiny) -> Corpus:
    """One word for the first four chunks, which reaches few experts, and then prose. All three share the tokenizer."""
    path = tiny["nemotron-h"].parent / "narrow.jsonl"
    documents = [{"text": " the" * 4 * 512}, *built_in_documents("calibration")]
    path.write_text("\n".join(map(json.dumps, documents)))
    settings = {"calibration": {"file": path, "tokens": MIN_TOKENS}, "modelopt": {"max_calibration_tokens": 8192}}
    recipe = Recipe.model_validate({"variants": ["NVFP4"], "gguf": {"imatrix": "none"}, **settings})
    checkpoint = fetch_checkpoint(store, resolve_source(str(tiny["nemotron-h"]), recipe.source))
    return render_corpus(store, modelopt, checkpoint, recipe, gather_documents(store, recipe, FORMATS))


class EditableExport:
    """An export to damage. `tensors` maps each name to its type and its stored codes."""

    def __init__(self, export: Export, folder: Path):
        self.original, self.folder = export, shutil.copytree(export.folder, folder)
        stored = read_tensors([folder / "model.safetensors"])
        self.tensors = {name: (tensor.dtype, tensor.stored()) for name, tensor in stored.items()}

    def __getitem__(self, name):
        return self.tensors[name][1]

    def drop(self, prefix):
        names = [name for name in self.tensors if name.startswith(prefix)]
        assert names
        for name in names:
            del self.tensors[name]

    def multiply(self, pattern, factor):
        names = [name for name in self.tensors if re.search(pattern, name)]
        assert names
        for name in names:
            self[name][...] *= factor

    def nudge_codes(self, pattern, share):
        """Move a share of the NVFP4 or FP8 weights to a neighbouring code, as a faulty rounding would."""
        rng = np.random.default_rng(0)
        for name, (dtype, codes) in self.tensors.items():
            if name.endswith(".weight") and re.search(pattern, name) and dtype in ("U8", "F8_E4M3"):
                for bit in (1, 16) if dtype == "U8" else (1,):
                    # Next to FP8's largest value is NaN.
                    is_nudged = (rng.random(codes.shape) < share) & ((dtype == "U8") | (codes & 0x7F != 0x7E))
                    codes ^= is_nudged * np.uint8(bit)

    def edit_json(self, name, change):
        value = json.loads((self.folder / name).read_text())
        change(value)
        (self.folder / name).write_text(json.dumps(value))

    def edit_exclusions(self, change):
        self.edit_json("config.json", lambda config: change(config["quantization_config"]["ignore"]))
        self.edit_json("hf_quant_config.json", lambda config: change(config["quantization"]["exclude_modules"]))

    def save_tensors(self):
        header, data = {}, bytearray()
        for name, (dtype, codes) in self.tensors.items():
            header[name] = {"dtype": dtype, "shape": codes.shape, "data_offsets": [len(data), len(data) + codes.nbytes]}
            data += np.ascontiguousarray(codes).tobytes()
        encoded = json.dumps(header).encode()
        (self.folder / "model.safetensors").write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)

    def export(self) -> Export:
        files = {path.name: StoredFile(path, path.stat().st_size, sha256_file(path)) for path in self.folder.iterdir()}
        return replace(self.original, folder=self.folder, files=files)
