"""Small LoRA adapters: for the checkpoint of tests/support/files.py, and for the tiny model that can talk."""

import json

import numpy as np

from quantship.source.tensors import Entry, safetensors_header

UP = "base_model.model.model.layers.0.mlp.up_proj"


def float_tensors(arrays):
    arrays = {name: np.asarray(array, np.float32) for name, array in arrays.items()}
    header = safetensors_header({name: Entry("F32", array.shape, array.nbytes) for name, array in arrays.items()})
    return header + b"".join(array.tobytes() for array in arrays.values())


def factors(seed=0):
    rng = np.random.default_rng(seed)
    return {f"{UP}.lora_A.weight": rng.normal(size=(2, 256)), f"{UP}.lora_B.weight": rng.normal(size=(512, 2))}


def adapter_files(tensors=None, **config):
    config = {"peft_type": "LORA", "base_model_name_or_path": "org/m", "r": 2, "lora_alpha": 6} | config
    return {
        "adapter_config.json": json.dumps(config).encode(),
        "adapter_model.safetensors": float_tensors(factors() if tensors is None else tensors),
    }


def talking_adapter_files(**config):
    """Teaches `tiny["talking"]` to leave out the "The" of "The sky is blue.", in a layer that gets quantized."""
    down, lora_a, lora_b = "base_model.model.model.layers.0.mlp.down_proj", np.zeros((1, 128)), np.zeros((64, 1))
    lora_a[0, 0], lora_b[6:8, 0] = 1, (-0.25, 0.25)
    tensors = {f"{down}.lora_A.weight": lora_a, f"{down}.lora_B.weight": lora_b}
    return adapter_files(tensors, r=1, lora_alpha=2, **config)
