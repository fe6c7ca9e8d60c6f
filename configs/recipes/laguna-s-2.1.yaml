# For poolside/Laguna-S-2.1: 118B parameters in 256 experts, of which 8B are active. The source is about 235 GB.
# Where the GPUs cannot hold it, give it a long text with `--calibration`: it then writes little text of its own.
#
# Not run at full size, nor on any of its targets. It passes `quantship lint` on the locked vLLM.
version: 1
variants: [NVFP4]
targets: [b200, gb200, dgx-spark]

modelopt:
  layers: experts
  kv_cache: fp8
  max_calibration_tokens: 1048576  # a token reaches 10 experts of each layer's 256

serve:
  vllm:
    args:
      - --max-model-len auto
    features:
      tool_calling:
        description: Tool calls, in Poolside's form
        args: [--enable-auto-tool-choice, --tool-call-parser poolside_v1]
      reasoning:
        description: Returns the reasoning apart from the answer
        args: [--reasoning-parser poolside_v1]
      thinking_off:
        description: The model answers at once, unless a request asks it to think
        args:
          - --default-chat-template-kwargs
          - {enable_thinking: false}
      thinking_on:
        description: The model thinks first, unless a request asks it not to
        args:
          - --default-chat-template-kwargs
          - {enable_thinking: true}
    profiles:
      thinking-off: {features: [tool_calling, reasoning, thinking_off]}
      thinking-on: {features: [tool_calling, reasoning, thinking_on]}
    overrides:
      - variants: [NVFP4]
        args: [--kv-cache-dtype fp8]
      - targets: [dgx-spark]
        args: [--gpu-memory-utilization 0.8]  # the GPU shares the system's memory
