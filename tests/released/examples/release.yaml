# layerproof validate MODEL --config release.yaml
targets: [vllm:h100:tp8, sglang:b200]
max_vram_gb: 24GB
rules:
  dead-expert: error
  unmatched-tensors: ignore
projections:
  kernel_experts: all
generation:
  prompts: ["Explain a mutex in one sentence."]
