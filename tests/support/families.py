"""Tiny random checkpoints of real model families: as they are published, and after transformers 5 has saved them."""

import json
import subprocess
from functools import partial
from pathlib import Path
from typing import NamedTuple

from quantship.core.process import tool_environment
from tests.support import family_tokenizers as tokenizers

SIZE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
GATED_DELTA = {
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
GEMMA = {"tie_word_embeddings": True, "sliding_window": 512, "query_pre_attn_scalar": 64}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 32, "mamba_n_groups": 1, "mamba_expand": 2}
MAMBA |= {"mamba_d_conv": 4}
NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 64, "ssm_state_size": 32, "n_groups": 1, "num_hidden_layers": 4}

smollm, gpt2_class = tokenizers.smollm, partial(tokenizers.smollm, tokenizer_class="GPT2Tokenizer")
llama2 = partial(tokenizers.sentencepiece, tokenizer_class="LlamaTokenizer", start="<|im_start|>", end="<|im_end|>")
phi3 = partial(llama2, end="<|endoftext|>")  # llama.cpp looks this token up
gemma = partial(
    tokenizers.sentencepiece, tokenizer_class="GemmaTokenizer", start="<start_of_turn>", end="<end_of_turn>"
)
qwen = partial(tokenizers.byte_level, tokenizer_class="Qwen2Tokenizer", eos="<|im_end|>")
qwen3 = partial(qwen, vocabulary="qwen2", template="Qwen-Qwen2.5-7B-Instruct")
llama3 = partial(
    tokenizers.byte_level,
    vocabulary="llama-bpe",
    tokenizer_class="PreTrainedTokenizerFast",
    template="meta-llama-Llama-3.2-3B-Instruct",
    bos="<|begin_of_text|>",
    eos="<|eot_id|>",
)


class Family(NamedTuple):
    model_type: str
    architecture: str
    write_tokenizer: object
    config: dict
    """The published config's own keys, beside SIZE."""
    mends: tuple[str, ...] = ()
    """Words of each mend that the saved form needs. The published form needs none."""


REBUILT, NO_MTP = ("Rebuilt tokenizer.model", "added tokens"), ("no MTP head",)
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 1024}
FAMILIES = {
    "smollm2": Family("llama", "LlamaForCausalLM", gpt2_class, {"tie_word_embeddings": True, "rope_theta": 1e5}),
    "llama2": Family("llama", "LlamaForCausalLM", llama2, {}, REBUILT),
    "llama3": Family("llama", "LlamaForCausalLM", llama3, {"rope_scaling": {"rope_type": "llama3", **LLAMA3_ROPE}}),
    "mixtral": Family("mixtral", "MixtralForCausalLM", llama2, {"num_local_experts": 4}, REBUILT),
    "phi3": Family("phi3", "Phi3ForCausalLM", phi3, {"original_max_position_embeddings": 8192}, REBUILT),
    "phi4": Family(
        "phi3", "Phi3ForCausalLM", gpt2_class, {"original_max_position_embeddings": 8192}, ("tokenizer_class",)
    ),
    "gemma2": Family("gemma2", "Gemma2ForCausalLM", gemma, GEMMA, REBUILT),
    "gemma3": Family(
        "gemma3_text",
        "Gemma3ForCausalLM",
        gemma,
        GEMMA | {"num_hidden_layers": 6, "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
        REBUILT,
    ),
    "qwen3": Family("qwen3", "Qwen3ForCausalLM", qwen3, {"tie_word_embeddings": True, "rope_theta": 1e6}),
    "qwen3-moe": Family(
        "qwen3_moe", "Qwen3MoeForCausalLM", qwen3, EXPERTS | {"num_experts": 4, "norm_topk_prob": True}
    ),
    "qwen3-next": Family(
        "qwen3_next",
        "Qwen3NextForCausalLM",
        qwen3,
        GATED_DELTA | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 128},
    ),
    "qwen3.5": Family(
        "qwen3_5_text",
        "Qwen3_5ForCausalLM",
        partial(qwen, vocabulary="qwen35", template="Qwen3.5-4B"),
        GATED_DELTA
        | {"mtp_num_hidden_layers": 1, "tie_word_embeddings": True}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [3, 3, 2]}},
        NO_MTP,
    ),
    "deepseek-v3": Family(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        smollm,
        EXPERTS
        | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "scoring_func": "sigmoid"}
        | {"topk_method": "noaux_tc"}
        | {"num_key_value_heads": 2, "q_lora_rank": 128, "kv_lora_rank": 128, "num_nextn_predict_layers": 1},
        NO_MTP,
    ),
    "granite-hybrid": Family(
        "granitemoehybrid",
        "GraniteMoeHybridForCausalLM",
        smollm,
        MAMBA
        | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope", "attention_multiplier": 0.125}
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "shared_intermediate_size": 128},
        ("layer_types",),
    ),
    "nemotron-h": Family(
        "nemotron_h",
        "NemotronHForCausalLM",
        smollm,
        NEMOTRON | {"hybrid_override_pattern": "M-*-"},
        ("hybrid_override_pattern",),
    ),
    "nemotron-h-moe": Family(
        "nemotron_h",
        "NemotronHForCausalLM",
        smollm,
        NEMOTRON
        | EXPERTS
        | {"hybrid_override_pattern": "ME*E", "n_routed_experts": 4, "moe_shared_expert_intermediate_size": 128},
    ),
    "lfm2": Family(
        "lfm2",
        "Lfm2ForCausalLM",
        smollm,
        {"layer_types": ["conv", "full_attention"], "tie_word_embeddings": True, "conv_dim": 128, "block_dim": 128},
    ),
}
FORMS = ("published", "saved")


def write_families(parent, llama, names=tuple(FAMILIES)):
    """Return each family's folder, by its name and its form."""
    for name in names:
        family, folder = FAMILIES[name], parent / name
        folder.mkdir(parents=True)
        tokens = family.write_tokenizer(folder, llama.tree.folder / "models")
        config = {"model_type": family.model_type, "architectures": [family.architecture]} | SIZE | tokens
        (folder / "config.json").write_text(json.dumps(config | family.config, indent=2))
    command = [llama.python, Path(__file__).parent / "tiny_models" / "save_families.py"]
    environment = tool_environment({"PYTHONDONTWRITEBYTECODE": "1"})
    done = subprocess.run(
        [*command, *(parent / name for name in names)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return {name: dict(zip(FORMS, (parent / name, parent / f"{name}-saved"), strict=True)) for name in names}
