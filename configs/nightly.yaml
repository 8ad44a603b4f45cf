# Everything, at length, for a worker with time to spare.
keep_going: true
projections:
  kernel_experts: all
serving:
  tokens: 8192
generation:
  max_new_tokens: 64
quality:
  context: 16384
  advice: true
