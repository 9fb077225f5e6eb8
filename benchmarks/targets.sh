#!/bin/sh
# Measures `"pti": true` on a running server, under every condition in docs/results.md.
#   sh benchmarks/targets.sh COCO_DIR OUTPUT_DIR [options of vllm-pti eval]
# It resumes. No prompt here but the paper's is used by `calibrate`.
set -eu
here=$(dirname "$0") coco=$1 out=$2
shift 2
set -- --coco "$coco" --concurrency 96 "$@"

vllm-pti eval chair -o "$out/chair" "$@"
vllm-pti eval pope -o "$out/pope" "$@"

set -- --limit 100 "$@"
vllm-pti eval chair -o "$out/see" --prompt "What do you see? Describe it fully." "$@"
vllm-pti eval chair -o "$out/tell" --prompt "Tell me all about this photo." "$@"
vllm-pti eval chair -o "$out/report" --prompt "Write a detailed report on the image's contents." "$@"
vllm-pti eval chair -o "$out/system" --system "$(cat "$here/system_prompt.txt")" "$@"
vllm-pti eval chair -o "$out/nucleus" --decoding nucleus "$@"

python "$here/short_answers.py" facts -o "$out/facts" "$@"
python "$here/short_answers.py" json -o "$out/json" "$@"
schema='{"type": "object", "required": ["objects"], "additionalProperties": false, "properties":
  {"objects": {"type": "array", "maxItems": 8, "items": {"type": "string"}}}}'
python "$here/short_answers.py" json -o "$out/schema" "$@" \
  --extra-body "{\"structured_outputs\": {\"json\": $schema}}"

# A CPU server can run out of memory if it encodes all of these tiles at once.
vllm-pti eval chair -o "$out/tiles" "$@" --limit 20 --concurrency 8 \
  --extra-body '{"mm_processor_kwargs": {"do_image_splitting": true}}'
