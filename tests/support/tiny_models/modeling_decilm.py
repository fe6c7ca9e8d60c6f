"""The tiny DeciLM's own code: a Llama whose layers may lack their attention, their MLP or both."""

import copy

from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama as llama


class DeciLMConfig(LlamaConfig):
    model_type = "nemotron-nas"


class DeciLMLayer(llama.GradientCheckpointingLayer):
    def __init__(self, config, index):
        super().__init__()
        block, config = config.block_configs[index], copy.copy(config)
        self.self_attn = self.mlp = None
        if group := block["attention"]["n_heads_in_group"]:
            config.num_key_value_heads = config.num_attention_heads // group
            self.input_layernorm = llama.LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
            self.self_attn = llama.LlamaAttention(config, index)
        if multiplier := block["ffn"]["ffn_mult"]:
            config.intermediate_size = int(2 * multiplier * config.hidden_size / 3)
            self.post_attention_layernorm = llama.LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
            self.mlp = llama.LlamaMLP(config)

    def forward(self, hidden_states, **options):
        if self.self_attn is not None:
            hidden_states = hidden_states + self.self_attn(self.input_layernorm(hidden_states), **options)[0]
        if self.mlp is not None:
            hidden_states = hidden_states + self.mlp(self.post_attention_layernorm(hidden_states))
        return hidden_states


class DeciLMForCausalLM(LlamaForCausalLM):
    config_class = DeciLMConfig

    def __init__(self, config):
        super().__init__(config)
        for index in range(config.num_hidden_layers):
            self.model.layers[index] = DeciLMLayer(config, index)
        self.post_init()
