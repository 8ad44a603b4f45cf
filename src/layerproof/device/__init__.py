"""The isolated worker process, the GPU lock and the VRAM cap."""
