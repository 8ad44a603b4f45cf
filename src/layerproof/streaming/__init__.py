"""AirLLM's layer streaming, and the full load that it is held against."""
