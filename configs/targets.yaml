# The targets that a recipe can name. `gpu` is a word of the name that NVML gives the first GPU,
# and `vllm_hardware` the key by which vLLM's recipes know the machine.
cpu: {}
a100: {gpu: A100}
h100: {gpu: H100, vllm_hardware: h100}
h200: {gpu: H200, vllm_hardware: h200}
b200: {gpu: B200, vllm_hardware: b200}
gb200: {gpu: GB200, vllm_hardware: gb200}
dgx-spark: {gpu: GB10, vllm_hardware: dgx_spark_gb10}
rtx-3090: {gpu: RTX 3090}
rtx-4090: {gpu: RTX 4090}
rtx-5090: {gpu: RTX 5090, vllm_hardware: rtx_5090}
