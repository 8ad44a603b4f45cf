"""Each quantised weight's scales, and what the quantisation config declares of it."""
