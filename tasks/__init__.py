"""Prefect tasks, one file a stage: retries and artifacts, no numerics."""
