"""Usage: write_encoded.py TOKENIZER FOLDER, in the ModelOpt toolchain.

Writes tiny random checkpoints whose weights are stored in some special way: as stacked experts, in FP8, in MXFP4,
or under names that vLLM changes.
Beside each quantized one lies NAME.safetensors, with the weights as torch and transformers dequantize them.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

SIZE = {
    "vocab_size": 49152,
    "hidden_size": 192,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
    "initializer_range": 0.05,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "head_dim": 64,
    "norm_topk_prob": True,
}


def granite_hybrid():
    mamba = {"mamba_n_heads": 6, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_chunk_size": 32}
    layers = {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 64, "position_embedding_type": "nope"}
    return tf.GraniteMoeHybridForCausalLM(tf.GraniteMoeHybridConfig(**SIZE, **EXPERTS, **mamba, **layers))


def falcon_h1():
    mamba = {"mamba_d_ssm": 384, "mamba_n_heads": 6, "mamba_d_state": 16, "mamba_chunk_size": 32, "head_dim": 64}
    return tf.FalconH1ForCausalLM(tf.FalconH1Config(**SIZE, **mamba))


def deepseek_v3():
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "first_k_dense_replace": 1}
    routing = {"n_group": 1, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    latent = {"num_key_value_heads": 3, "q_lora_rank": 64, "kv_lora_rank": 64, "num_nextn_predict_layers": 0}
    return tf.DeepseekV3ForCausalLM(tf.DeepseekV3Config(**SIZE | latent, **experts, **routing))


def lfm2():
    layers = {"layer_types": ["conv", "full_attention"], "conv_dim": 192, "block_dim": 192}
    return tf.Lfm2ForCausalLM(tf.Lfm2Config(**SIZE, **layers))


def zamba2():
    """Two shared blocks, each used twice. vLLM numbers the layers 4 to 14, so that one number ends in another."""
    layers = {"num_hidden_layers": 11, "layers_block_type": ["mamba", "hybrid"] * 4 + ["mamba"] * 3}
    shared = {"num_mem_blocks": 2, "num_key_value_heads": 3, "use_shared_attention_adapter": True, "adapter_rank": 16}
    mamba = {"n_mamba_heads": 6, "mamba_d_state": 16, "chunk_size": 16}
    return tf.Zamba2ForCausalLM(tf.Zamba2Config(**SIZE | layers | shared, **mamba))


def llama4():
    layers = {"intermediate_size_mlp": 128, "head_dim": 64, "num_experts_per_tok": 1}
    return tf.Llama4ForCausalLM(tf.Llama4TextConfig(**SIZE, **EXPERTS | layers))


def qwen3_vl_moe():
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [12, 10, 10], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 192}
    text = SIZE | QWEN_EXPERTS | {"rope_parameters": rope}
    config = tf.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": []})
    return tf.Qwen3VLMoeForConditionalGeneration(config)


def transpose_experts(tensors):
    """As Qwen3-VL is published, however transformers saves it."""
    for name, tensor in tensors.items():
        if tuple(tensor.shape) in ((4, 128, 192), (4, 192, 64)) and tensor.shape[2 if "gate" in name else 1] == 192:
            tensors[name] = tensor.transpose(1, 2).contiguous()


def to_fp8(scale_name, block, declared):
    def encode(tensors):
        plain = dict(tensors)
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            weight = tensors[name].float()
            size = [length or whole for length, whole in zip(block, weight.shape, strict=True)]
            scales = torch.nn.functional.max_pool2d(weight.abs()[None], size, ceil_mode=True)[0] / 448
            full = scales.repeat_interleave(size[0], 0).repeat_interleave(size[1], 1)[: len(weight), : weight.shape[1]]
            tensors[name] = (weight / full).to(torch.float8_e4m3fn)
            plain[name] = (tensors[name].float() * full).bfloat16()
            tensors[name + scale_name] = scales if any(block) else scales.squeeze()
            if not any(block):
                tensors[name.removesuffix("weight") + "input_scale"] = torch.tensor(0.1)
        return declared, plain

    return encode


def to_mxfp4(tensors):
    plain = dict(tensors)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, width, rows = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (experts, rows, width // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
        plain[name] = convert_moe_packed_tensors(blocks, scales).contiguous()
    return {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, plain


def llama():
    return tf.LlamaForCausalLM(tf.LlamaConfig(**SIZE))


CHANNELS = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
MODELS = {
    "granite": (lambda: tf.GraniteMoeForCausalLM(tf.GraniteMoeConfig(**SIZE, **EXPERTS)), None),
    "granite-hybrid": (granite_hybrid, None),
    "falcon-h1": (falcon_h1, None),
    "mixtral": (lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**SIZE, **EXPERTS)), None),
    "deepseek-v3": (deepseek_v3, None),
    "lfm2": (lfm2, None),
    "zamba2": (zamba2, None),
    "llama4": (llama4, None),
    "qwen3-vl-moe": (qwen3_vl_moe, transpose_experts),
    "fp8-block": (
        lambda: tf.Qwen3MoeForCausalLM(tf.Qwen3MoeConfig(**SIZE, **QWEN_EXPERTS)),
        to_fp8("_scale_inv", (128, 128), {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    ),
    "fp8-tensor": (llama, to_fp8("_scale", (0, 0), {"quant_method": "fp8", "activation_scheme": "static"})),
    "fp8-channel": (
        llama,
        to_fp8(
            "_scale",
            (1, 0),
            {
                "quant_method": "compressed-tensors",
                "format": "float-quantized",
                "config_groups": {"group_0": {"targets": ["Linear"], "weights": CHANNELS}},
            },
        ),
    ),
    "mxfp4": (lambda: tf.GptOssForCausalLM(tf.GptOssConfig(**SIZE, **EXPERTS)), to_mxfp4),
}


def write(folder, tokenizer, build, encode):
    torch.manual_seed(0)
    shutil.copytree(tokenizer, folder, ignore=shutil.ignore_patterns(".*"))
    build().bfloat16().save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    if encode and (encoded := encode(tensors)):
        config = json.loads((folder / "config.json").read_text()) | {"quantization_config": encoded[0]}
        (folder / "config.json").write_text(json.dumps(config))
        save_file(encoded[1], folder.with_suffix(".safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    for name, (build, encode) in MODELS.items():
        write(Path(sys.argv[2], name), Path(sys.argv[1]), build, encode)
