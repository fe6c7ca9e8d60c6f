#!/usr/bin/env bash
# Four checked quants with llama.cpp's own tools, as a careful person would make them. It works in the current folder.
# Usage: by_hand.sh PYTHON LLAMA_CPP_SOURCE BIN_FOLDER CHECKPOINT CALIBRATION_TEXT EVALUATION_TEXT THREADS PORT
set -euo pipefail
python=$1 source=$2 bin=$3 checkpoint=$4 calibration=$5 evaluation=$6 threads=$7 port=$8
questions=(
  "Why is the sky blue? Answer in a few sentences."
  "Write a short story about a fox who finds a key."
  "What is the capital of France?"
  "Write a polite email that asks a colleague to move a meeting to Thursday."
  "How do I make a good cup of tea?"
  "Suggest what to do on a rainy weekend in a small town."
  "A box holds 12 eggs. How many eggs are in 3 boxes?"
  "Explain to a child how plants get their food."
  "Write a Python function that returns the largest number in a list."
  "Why did people begin to build cities near rivers?"
  "What is the difference between a violin and a guitar?"
  "Describe the ocean at night."
)

answer_and_time() {
  "$bin/llama-server" -m "$1.gguf" -t "$threads" -c 2048 --host 127.0.0.1 --port "$port" > "$1.server.log" 2>&1 &
  local server=$!
  trap 'kill $server' EXIT
  until curl -sf --noproxy '*' "http://127.0.0.1:$port/health" > /dev/null; do kill -0 $server; sleep 0.1; done
  for question in "${questions[@]}"; do
    curl -sf --noproxy '*' "http://127.0.0.1:$port/v1/chat/completions" \
      -d "{\"messages\": [{\"role\": \"user\", \"content\": \"$question\"}], \"max_tokens\": 128, \"temperature\": 0}"
    echo
  done > "$1.answers.jsonl"
  kill $server
  wait $server || true
  trap - EXIT
  "$bin/llama-bench" -m "$1.gguf" -t "$threads" -p 512 -n 128 -o json > "$1.bench.json"
}

"$python" "$source/convert_hf_to_gguf.py" "$checkpoint" --outtype bf16 --outfile BF16.gguf
"$bin/llama-imatrix" -m BF16.gguf -t "$threads" -f "$calibration" -c 512 --chunks 32 -o imatrix.gguf
"$bin/llama-perplexity" -m BF16.gguf -t "$threads" -f "$evaluation" -c 512 --chunks 16 --kl-divergence-base base.logits
answer_and_time BF16
for type in Q2_K Q3_K_M Q4_K_M Q5_K_M; do
  "$bin/llama-quantize" --imatrix imatrix.gguf BF16.gguf "$type.gguf" "$type" "$threads"
  "$bin/llama-perplexity" -m "$type.gguf" -t "$threads" -c 512 --kl-divergence-base base.logits --kl-divergence > "$type.kld.txt"
  answer_and_time "$type"
done
