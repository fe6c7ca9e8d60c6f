# What `quantship release` does without --recipe. Your own recipe needs only the keys that it changes.
version: 1
variants: [Q2_K, Q3_K_M, Q4_K_M, Q5_K_M, NVFP4]

source:
  allow_code: false

calibration:
  tokens: 16384

evaluation:
  positions: 4000

gguf:
  imatrix: compute
  split_above_gb: 45
  projector: true

benchmark:
  prompt_tokens: 512
  output_tokens: 128
  repeats: 3
