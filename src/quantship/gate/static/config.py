"""Holds our own conversion's hyperparameters against config.json, for the keys that architectures share."""

from collections.abc import Iterator, Mapping
from typing import Any

from quantship.gate.report import Finding
from quantship.gate.static.hyperparameters import CHECK, EPSILONS, effective, is_number, same, stated
from quantship.gate.static.wording import differs, grouped
from quantship.variant.gguf.artifact import Gguf

_EPSILON_NAMES = ("rms_norm_eps", "norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon")
_NAMES_IN_CONFIG = {
    "block_count": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "context_length": ("max_position_embeddings", "n_ctx", "n_positions", "seq_length", "max_seq_len"),
    "embedding_length": ("hidden_size", "n_embd", "d_model"),
    "attention.head_count": ("num_attention_heads", "n_head", "n_heads", "num_attention_heads_per_layer"),
    "attention.head_count_kv": ("num_key_value_heads", "n_kv_heads", "num_global_key_value_heads"),
    "attention.sliding_window": ("sliding_window", "sliding_window_size"),
    "expert_count": ("num_local_experts", "num_experts", "n_routed_experts"),
    "expert_used_count": ("num_experts_per_tok", "num_experts_per_token"),
    "expert_group_count": ("n_group",),
    "expert_group_used_count": ("topk_group",),
    "expert_weights_scale": ("routed_scaling_factor", "moe_routed_scaling_factor"),
    "expert_weights_norm": ("norm_topk_prob",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "ssm.state_size": ("ssm_state_size", "mamba_d_state"),
    **dict.fromkeys(EPSILONS, _EPSILON_NAMES),
}
_GATING_NAMES = ("scoring_func", "score_function", "score_func")
_GATING_NUMBERS = {"softmax": 1, "sigmoid": 2}
_RECURRENT_CONTEXT = 2**20
# The converter departs from the config on purpose for these, by the start of the architecture's name.
_DERIVED = {
    "context_length": ("falcon", "plamo", "hunyuan", "bloom"),
    "rope.freq_base": ("hunyuan", "chatglm", "limite", "codeshell"),
    "attention.head_count_kv": ("plamo",),
    "rope.scaling.factor": ("hunyuan",),
    "rope.scaling.type": ("hunyuan",),
}


def against_config(gguf: Gguf, config: Mapping[str, Any]) -> Iterator[Finding]:
    given, values = stated(gguf), effective(gguf)
    # A key that the file leaves out is most often one that llama.cpp's code for the architecture fixes.
    ours = {key: given[key] for key in (*_NAMES_IN_CONFIG, "expert_gating_func") if key in given}
    ours |= {key: values[key] for key in ("rope.freq_base", "rope.scaling.type", "rope.scaling.factor")}
    ours |= {"block_count": values["block_count"], "rope.freq_base_swa": given.get("rope.freq_base_swa")}
    if "sliding_attention" in (config.get("layer_types") or ()):
        ours.setdefault("attention.sliding_window", 0)
    wrong, derived = list[str](), list[str]()
    for key, allowed in _expected(config).items():
        value = ours.get(key)
        if value is not None and allowed and not _agrees(key, value, allowed, given):
            is_derived = gguf.architecture.startswith(_DERIVED.get(key, ()))
            (derived if is_derived else wrong).append(differs(key, value, allowed[0]))
    if _rope(config).get("rope_type") == "llama3" and "rope_freqs.weight" not in gguf.tensors:
        wrong.append("the RoPE scaling llama3 has no tensor rope_freqs.weight")
    next_step = "Name a llama.cpp whose converter knows this model, in the recipe's llama_cpp section."
    yield from grouped(CHECK, "Hyperparameters that are not those of config.json", wrong, next_step)
    yield from grouped(CHECK, "Hyperparameters that the converter derives for this architecture", derived, "", "info")


def _expected(config: Mapping[str, Any]) -> dict[str, list[Any]]:
    """For each key, the values that the config can be read to give."""
    expected = {
        key: [config[name] for name in names if config.get(name) is not None] for key, names in _NAMES_IN_CONFIG.items()
    }
    gating = (str(config.get(name)) for name in _GATING_NAMES)
    expected["expert_gating_func"] = [_GATING_NUMBERS[name] for name in gating if name in _GATING_NUMBERS]
    rope = _rope(config)
    local = _rope(config, "sliding_attention").get("rope_theta") if rope != _rope(config, "") else None
    bases = {"rope.freq_base": rope.get("rope_theta", config.get("rope_theta")), "rope.freq_base_swa": local}
    expected |= {key: [base] for key, base in bases.items() if is_number(base)}
    kind, factor = rope.get("rope_type", "default"), rope.get("factor")
    if kind in ("linear", "yarn") and is_number(factor) and factor != 1:
        expected |= {"rope.scaling.type": [kind], "rope.scaling.factor": [factor]}
    elif kind == "default":
        expected["rope.scaling.factor"] = [1]
    return expected


def _rope(config: Mapping[str, Any], layers: str = "full_attention") -> dict[str, Any]:
    settings = config.get("rope_parameters") or config.get("rope_scaling")
    if not isinstance(settings, dict):
        return {}
    settings = settings[layers] if isinstance(settings.get(layers), dict) else settings
    return {"rope_type": settings.get("type", "default"), **settings}


def _agrees(key: str, value: Any, allowed: list[Any], given: Mapping[str, Any]) -> bool:
    if any(same(value, option) for option in allowed):
        return True
    if isinstance(value, list):
        # Sizes that vary by layer come from keys of the architecture's own.
        return not any(isinstance(option, list) and len(option) == len(value) for option in allowed)
    if any(isinstance(option, list) for option in allowed):
        return any(value in option for option in allowed if isinstance(option, list))
    if key == "block_count":
        return given.get(key) in allowed
    if key == "context_length":
        return bool(value == _RECURRENT_CONTEXT and any(name.startswith(("ssm.", "wkv.")) for name in given))
    # Latent attention is stored as one shared head, and a model without attention has none.
    is_latent = key == "attention.head_count_kv" and value == 1 and "attention.kv_lora_rank" in given
    return is_latent or (key.startswith("attention.head_count") and value == 0 and "ssm.state_size" in given)
