"""Sparse checkpoints of real models: the config, every tensor's header and a small tokenizer, but no weights.

The Llamas and Qwens have their published sizes. The three models of the built-in recipes have their published depth,
width and parameter count, but the order and sizes of some layers are approximate.
"""

import json
import math
import os
import re
from collections import Counter

_SHARD_BYTES = 50 * 10**9
_LLAMA_TURN = "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
_LLAMA_CHAT = (
    "{{ bos_token }}{% if tools %}Environment: ipython\nRespond in the format "
    '{"name": function name, "parameters": dictionary of argument name and its value}.{{ tools | tojson }}{% endif %}'
    f"{{% for m in messages %}}{_LLAMA_TURN}{{% for call in m.tool_calls or [] %}}"
    '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}{% endfor %}'
    "{{ m.content }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
_JSON_CALL = '\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
_ARGUMENTS = "{% for key, value in call.function.arguments | items %}"
_XML_CALL = (
    f"\n<function={{{{ call.function.name }}}}>\n{_ARGUMENTS}<parameter={{{{ key }}}}>\n{{{{ value }}}}\n</parameter>\n"
    "{% endfor %}</function>\n"
)
_PAIRS_CALL = (
    f"{{{{ call.function.name }}}}{_ARGUMENTS}<arg_key>{{{{ key }}}}</arg_key><arg_value>{{{{ value }}}}</arg_value>"
    "{% endfor %}"
)
_LLAMA_TOKENS = ("<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>")
_CHATML_TOKENS = ("<|endoftext|>", "<|im_end|>", "<|im_start|>", "<think>", "</think>", "<tool_call>", "</tool_call>")
_LAGUNA_TOKENS = ("<|EOS|>", "</assistant>", "<assistant>", *_CHATML_TOKENS[3:])
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def _thinking_chat(call, start="<|im_start|>{{ m.role }}\n", end="<|im_end|>\n"):
    return (
        "{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}"
        f"{{% for m in messages %}}{start}{{{{ m.content }}}}"
        f"{{% for call in m.tool_calls or [] %}}<tool_call>{call}</tool_call>{{% endfor %}}{end}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{start.replace('{{ m.role }}', 'assistant')}"
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
    )


def _under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _norms(width, *names):
    return {f"{name}.weight": (width,) for name in names or ("input_layernorm", "post_attention_layernorm")}


def _linear(name, rows, columns):
    return {f"{name}.weight": (rows, columns), f"{name}.bias": (rows,)}


def _attention(width, heads, kv_heads, head=128, *, has_norms=False):
    shapes = {"q_proj.weight": (heads * head, width), "o_proj.weight": (width, heads * head)}
    shapes |= dict.fromkeys(("k_proj.weight", "v_proj.weight"), (kv_heads * head, width))
    return shapes | (_norms(head, "q_norm", "k_norm") if has_norms else {})


def _mlp(width, size, *, is_gated=True):
    gate = {"gate_proj.weight": (size, width)} if is_gated else {}
    return gate | {"up_proj.weight": (size, width), "down_proj.weight": (width, size)}


def _experts(width, size, count, *, is_gated=True):
    expert = _mlp(width, size, is_gated=is_gated)
    routed = {f"experts.{index}.{name}": shape for index in range(count) for name, shape in expert.items()}
    return routed | {"gate.weight": (count, width)}


def _stack(width, vocabulary, layers, prefix="model", embedding="embed_tokens", norm="norm"):
    shapes = {f"{prefix}.{embedding}.weight": (vocabulary, width)}
    for index, layer in enumerate(layers):
        shapes |= _under(f"{prefix}.layers.{index}", layer)
    return shapes | _norms(width, f"{prefix}.{norm}") | {"lm_head.weight": (vocabulary, width)}


def _config(architecture, model_type, width, layers, heads, kv_heads, vocabulary, context, **more):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "bos_token_id": 256,
        "eos_token_id": 257,
    } | more


def _llama(width, count, heads, size):
    more = {"intermediate_size": size, "hidden_act": "silu", "rope_theta": 500000.0, "rope_scaling": _LLAMA3_ROPE}
    config = _config("LlamaForCausalLM", "llama", width, count, heads, 8, 128256, 131072, **more)
    layer = _under("self_attn", _attention(width, heads, 8)) | _under("mlp", _mlp(width, size)) | _norms(width)
    return config, _stack(width, 128256, [layer] * count), _LLAMA_TOKENS, _LLAMA_CHAT


def _qwen3_moe():
    config = _config("Qwen3MoeForCausalLM", "qwen3_moe", 2048, 48, 32, 4, 151936, 40960, rope_theta=1e6)
    config |= {"intermediate_size": 6144, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
    config |= {"norm_topk_prob": True, "decoder_sparse_step": 1, "use_sliding_window": False, "sliding_window": None}
    layer = _under("self_attn", _attention(2048, 32, 4, has_norms=True)) | _under("mlp", _experts(2048, 768, 128))
    return config, _stack(2048, 151936, [layer | _norms(2048)] * 48), _CHATML_TOKENS, _thinking_chat(_JSON_CALL)


def _qwen35():
    width, kinds = 5120, ["linear_attention"] * 3 + ["full_attention"]
    text = _config("Qwen3_5ForConditionalGeneration", "qwen3_5_text", width, 64, 24, 4, 248320, 262144, head_dim=256)
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    text |= {
        "intermediate_size": 17408,
        "layer_types": kinds * 16,
        "full_attention_interval": 4,
        "attn_output_gate": True,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "mamba_ssm_dtype": "float32",
        "mtp_num_hidden_layers": 1,
        "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
    }
    vision = {"model_type": "qwen3_5", "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
    vision |= {"patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2, "out_hidden_size": width}
    vision |= {"in_channels": 3, "num_position_embeddings": 2304, "deepstack_visual_indexes": []}
    config = {"architectures": text.pop("architectures"), "model_type": "qwen3_5", "tie_word_embeddings": False}
    linear = {
        "in_proj_qkv.weight": (10240, width),
        "in_proj_z.weight": (6144, width),
        "conv1d.weight": (10240, 1, 4),
        "norm.weight": (128,),
        "out_proj.weight": (width, 6144),
        **dict.fromkeys(("in_proj_a.weight", "in_proj_b.weight"), (48, width)),
        **dict.fromkeys(("A_log", "dt_bias"), (48,)),
    }
    rest = _under("mlp", _mlp(width, 17408)) | _norms(width)
    gated = _attention(width, 24, 4, 256, has_norms=True) | {"q_proj.weight": (12288, width)}
    full = _under("self_attn", gated) | rest
    shapes = _stack(width, 248320, [*[_under("linear_attn", linear) | rest] * 3, full] * 16, "model.language_model")
    mtp = _under("layers.0", full) | _norms(width, "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    shapes |= _under("mtp", mtp | {"fc.weight": (width, 2 * width)}) | _under("model.visual", _vision_tower(width))
    return config | {"text_config": text, "vision_config": vision}, shapes, _CHATML_TOKENS, _thinking_chat(_XML_CALL)


def _vision_tower(out_width, width=1152):
    block = _linear("attn.qkv", 3 * width, width) | _linear("attn.proj", width, width)
    block |= _linear("mlp.linear_fc1", 4304, width) | _linear("mlp.linear_fc2", width, 4304)
    block |= {f"norm{number}.{part}": (width,) for number in (1, 2) for part in ("weight", "bias")}
    shapes = {f"blocks.{index}.{name}": shape for index in range(27) for name, shape in block.items()}
    shapes |= _linear("merger.linear_fc1", 4 * width, 4 * width) | _linear("merger.linear_fc2", out_width, 4 * width)
    shapes |= dict.fromkeys(("merger.norm.weight", "merger.norm.bias", "patch_embed.proj.bias"), (width,))
    return shapes | {"patch_embed.proj.weight": (width, 3, 2, 16, 16), "pos_embed.weight": (2304, width)}


def _lightning():
    width, pattern = 2688, "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
    config = _config("NemotronHForCausalLM", "nemotron_h", width, 52, 32, 2, 131072, 1048576, layer_norm_epsilon=1e-5)
    config |= {"hybrid_override_pattern": pattern, "mtp_hybrid_override_pattern": "*E", "num_nextn_predict_layers": 1}
    config |= {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4}
    config |= {"chunk_size": 128, "mamba_ssm_cache_dtype": "float32", "intermediate_size": 1856}
    config |= {"n_routed_experts": 128, "num_experts_per_tok": 6, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
    config |= {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712}
    config |= {"norm_topk_prob": True, "routed_scaling_factor": 2.5}
    mamba = {
        "in_proj.weight": (4096 + 6144 + 64, width),
        "conv1d.weight": (6144, 1, 4),
        "conv1d.bias": (6144,),
        "norm.weight": (4096,),
        "out_proj.weight": (width, 4096),
        **dict.fromkeys(("A_log", "D", "dt_bias"), (64,)),
    }
    moe = _experts(width, 1856, 128, is_gated=False) | {"gate.e_score_correction_bias": (128,)}
    moe |= _under("shared_experts", _mlp(width, 3712, is_gated=False))
    mixers = {"M": mamba, "E": moe, "*": _attention(width, 32, 2)}
    layers = {kind: _under("mixer", mixer) | _norms(width, "norm") for kind, mixer in mixers.items()}
    shapes = _stack(width, 131072, map(layers.get, pattern), "backbone", "embeddings", "norm_f")
    first = layers["*"] | _norms(width, "enorm", "hnorm") | {"eh_proj.weight": (width, 2 * width)}
    shapes |= _under("mtp.layers.0", first) | _under("mtp.layers.1", layers["E"] | _norms(width, "final_layernorm"))
    return config, shapes, _CHATML_TOKENS, _thinking_chat(_XML_CALL)


def _laguna():
    width, heads = 3072, [48, 72, 72, 72] * 12
    config = _config("LagunaForCausalLM", "laguna", width, 48, 48, 8, 100352, 262144, intermediate_size=12288)
    config |= {
        "layer_types": ["full_attention", *["sliding_attention"] * 3] * 12,
        "mlp_layer_types": ["dense", *["sparse"] * 47],
        "num_attention_heads_per_layer": heads,
        "sliding_window": 512,
        "gating": "per-head",
        "num_experts": 256,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 1024,
        "shared_expert_intermediate_size": 1024,
        "moe_routed_scaling_factor": 2.5,
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 500000.0, "partial_rotary_factor": 0.5},
            "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 1.0},
        },
    }
    moe = _experts(width, 1024, 256) | _under("shared_expert", _mlp(width, 1024))
    moe["experts.e_score_correction_bias"] = (256,)
    layers = (
        _under("self_attn", _attention(width, count, 8, has_norms=True) | {"g_proj.weight": (count, width)})
        | _under("mlp", moe if index else _mlp(width, 12288))
        | _norms(width)
        for index, count in enumerate(heads)
    )
    chat = _thinking_chat(_PAIRS_CALL, "<{{ m.role }}>", "</{{ m.role }}>\n")
    return config, _stack(width, 100352, layers), _LAGUNA_TOKENS, chat


def _ultra():
    """162 layers: 64 whole ones, 4 with only a very wide FFN, and the rest empty."""
    width, wide, narrow, fused, empty = 16384, (16, 53248), (16, 26624), (None, 368640), (None, 0)
    blocks = [*[narrow] * 21, *[*[wide] * 4, *[empty] * 6] * 9, *[*[empty] * 10, fused] * 4, *[wide] * 7]
    config = _config("DeciLMForCausalLM", "nemotron-nas", width, 162, 128, None, 128256, 131072, rope_theta=500000.0)
    config["rope_scaling"] = _LLAMA3_ROPE | {"factor": 16.0}
    config["block_configs"] = [
        {
            "attention": {"n_heads_in_group": group, "no_op": not group, "replace_with_linear": False},
            "ffn": {"ffn_mult": 1.5 * size / width or None, "no_op": not size, "replace_with_linear": False},
        }
        for group, size in blocks
    ]
    layers = (
        (_under("self_attn", _attention(width, 128, 8)) | _norms(width, "input_layernorm") if group else {})
        | (_under("mlp", _mlp(width, size)) | _norms(width, "post_attention_layernorm") if size else {})
        for group, size in blocks
    )
    return config, _stack(width, 128256, layers), _LLAMA_TOKENS, _LLAMA_CHAT


MODELS = {
    "llama-8b": lambda: _llama(4096, 32, 32, 14336),
    "qwen3.5-27b": _qwen35,
    "qwen3-30b-a3b": _qwen3_moe,
    "llama-70b": lambda: _llama(8192, 80, 64, 28672),
    "nemotron-3.5-lightning": _lightning,
    "laguna-s-2.1": _laguna,
    "llama-3.1-nemotron-ultra-253b": _ultra,
}
"""The last three are named after their built-in recipes."""


def recipe_for(name):
    return name if name in list(MODELS)[-3:] else "default"


def write_real_shape(parent, name, *, stacks_experts=False, **changes):
    """Write the model `name` to `parent / name`, and return that folder. `changes` replace keys of its config.

    With `stacks_experts`, each layer has one tensor for each projection of its experts, which is far quicker to plan.
    """
    config, shapes, markers, chat = MODELS[name]()
    folder = parent / name
    folder.mkdir(parents=True, exist_ok=True)
    _write_json(folder / "config.json", config | changes)
    _write_json(folder / "generation_config.json", {"bos_token_id": 256, "eos_token_id": 257})
    if "vision_config" in config:
        sizes = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
        colours = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        _write_json(folder / "preprocessor_config.json", sizes | colours)
    _write_tokenizer(folder, markers, chat)
    _write_shards(folder, _stack_experts(shapes) if stacks_experts else shapes)
    return folder


def _stack_experts(shapes):
    stacks = {name: re.sub(r"experts\.\d+\.(\w+)\.weight", r"experts.\1", name) for name in shapes}
    counts = Counter(stacks.values())
    return {stack: shapes[name] if stack == name else (counts[stack], *shapes[name]) for name, stack in stacks.items()}


def _write_tokenizer(folder, markers, chat):
    """A byte-level vocabulary without merges. The first marker begins a text, and the second ends a turn."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256), *range(256, 324)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": 256 + n, "content": text, "special": "|" in text, **flags} for n, text in enumerate(markers)]
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    model = {"type": "BPE", "vocab": {chr(code): number for number, code in enumerate(visible)}, "merges": []}
    document = {"version": "1.0", "added_tokens": added, "pre_tokenizer": step, "decoder": step, "model": model}
    _write_json(folder / "tokenizer.json", document)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": markers[0], "eos_token": markers[1]}
    _write_json(folder / "tokenizer_config.json", settings | {"chat_template": chat})


def _write_shards(folder, shapes):
    headers, ends = [{}], [0]
    for name, shape in shapes.items():
        size = 2 * math.prod(shape)
        if ends[-1] + size > _SHARD_BYTES:
            headers.append({})
            ends.append(0)
        headers[-1][name] = {"dtype": "BF16", "shape": shape, "data_offsets": [ends[-1], ends[-1] + size]}
        ends[-1] += size
    files = {}
    for number, (header, end) in enumerate(zip(headers, ends, strict=True), 1):
        path = folder / f"model-{number:05}-of-{len(headers):05}.safetensors"
        encoded = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
        encoded += b" " * (-len(encoded) % 8)
        path.write_bytes(len(encoded).to_bytes(8, "little") + encoded)
        os.truncate(path, 8 + len(encoded) + end)
        files |= dict.fromkeys(header, path.name)
    _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": sum(ends)}, "weight_map": files})


def _write_json(path, document):
    path.write_text(json.dumps(document))
