"""Kernels under test: loading them, and their adapters."""
