"""Compares stored runs: what changed between two, and which of several is nearest to its source."""
