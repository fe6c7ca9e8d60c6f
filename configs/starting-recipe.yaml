# yaml-language-server: $schema=quantship-recipe.schema.json
##
## A recipe needs only the keys that differ from the defaults; docs/recipes.md lists them all.
## Paths start at this file's folder. Take the "# " from the lines that you want.
version: 1

## Any type of llama-quantize, NVFP4, FP8, or a goal such as tuned:Q3_K_M or tuned:3.5GiB.
variants: [Q2_K, Q3_K_M, Q4_K_M, Q5_K_M, NVFP4]

## The checkpoint's own .py files run only where this is true. Read them first.
# source:
#   allow_code: true

## Text like the model's real use: plain text, JSONL or Parquet. The built-in text is a general mix.
# calibration:
#   file: chats.jsonl
#   tokens: 65536

## The depths are static, quick, standard and soak. Limits follow the bits per weight unless you set them.
# gate:
#   depth: standard
#   limits_by_variant:
#     Q4_K_M: {max_kld: 0.05}

## Task scores against the baseline's: a preset, lm-eval's tasks, or a JSONL file of your own items.
# evals:
#   tasks: [quick]
#   margin: 2%

## Builds a variant that quantization has spoiled again, a little larger.
# repair:
#   tries: 2
#   size_allowance: 10%

## The machines that the release is meant for.
# targets: [cpu, h100]
