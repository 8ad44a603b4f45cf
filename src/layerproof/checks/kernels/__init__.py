"""The four kernel stages."""
