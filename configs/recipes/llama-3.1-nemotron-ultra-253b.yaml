# For nvidia/Llama-3_1-Nemotron-Ultra-253B-v1: 162 layers of unequal shape, many without attention or empty.
#
# Not run at full size. The source and its BF16 GGUF are about 507 GB each, and Q4_K_M is 151 GB; `quantship plan` gives
# the disk needed. It makes GGUFs only, so it gives vLLM no flag for `quantship lint` to check.
version: 1
variants: [Q2_K, Q3_K_M, Q4_K_M, Q5_K_M]

gguf:
  split_above_gb: 45  # without Xet, a file over 50 GB cannot be downloaded from the Hub

gate:
  reference: Q8_0  # half of BF16's memory
  transformers: false

benchmark:
  prompt_tokens: 256
  output_tokens: 32  # few machines hold the baseline in memory

llama_cpp:
  timeout_s: 14400
