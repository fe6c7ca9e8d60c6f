"""Describes what llama.cpp reads from a GGUF in each decode step."""

from quantship.engines.llama_cpp.flags import read_cache_types
from quantship.formats.gguf.artifact import GgufArtifact, read_gguf
from quantship.formats.gguf.memory import Hyperparameters, read_artifact_layout
from quantship.recipe.profile import Profile
from quantship.serving.decode_reads import DecodeReads
from quantship.source.gguf_header import layer_and_role


def count_decode_reads(artifact: GgufArtifact, profile: Profile) -> DecodeReads:
    """llama.cpp splits a model by layers, so its GPUs read one after the other."""
    gguf, layout = read_gguf(artifact), read_artifact_layout(artifact)
    loaded = {index for index, layer in enumerate(layout.layers) if not layer.is_mtp}
    expert_bytes = 0
    for tensor in gguf.tensors.values():
        index, role = layer_and_role(tensor.name)
        if index in loaded and "_exps" in role:
            expert_bytes += tensor.size_bytes
    keys, values = read_cache_types(profile) or ("f16", "f16")
    return DecodeReads(layout, (keys, values), expert_bytes, Hyperparameters(gguf).number("expert_count"))
