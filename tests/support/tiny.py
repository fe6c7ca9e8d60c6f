"""Tiny checkpoints: random ones of architectures whose real ones are too large to test, and one that can talk."""

import subprocess
from pathlib import Path

from huggingface_hub import hf_hub_download

from quantship.core.process import tool_environment
from tests.support.releases import SMOLLM

NAMES = ("nemotron-h", "laguna", "deci")
# llama.cpp's converter takes only tokenizers that it knows.
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


def _run_writer(script: str, folder: Path, modelopt) -> None:
    tokenizer = folder / "tokenizer"
    for name in _TOKENIZER_FILES:
        hf_hub_download(SMOLLM, name, local_dir=tokenizer)
    command = [modelopt.python, Path(__file__).parent / "tiny_models" / script, tokenizer, folder]
    environment = tool_environment({"PYTHONDONTWRITEBYTECODE": "1"})
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def encoded_checkpoints(folder: Path, modelopt) -> Path:
    """Write the checkpoints of tiny_models/write_encoded.py, each in a subfolder."""
    _run_writer("write_encoded.py", folder, modelopt)
    return folder


def tiny_checkpoints(folder: Path, modelopt) -> dict[str, Path]:
    """`deci` runs in ModelOpt only with source.allow_code, as the real one does."""
    _run_writer("write.py", folder, modelopt)
    return {name: folder / f"tiny-{name}" for name in (*NAMES, "deep-laguna", "neox", "talking")}


def many_experts_checkpoint(folder: Path, modelopt) -> Path:
    _run_writer("write_many_experts.py", folder, modelopt)
    return folder / "many-experts"
