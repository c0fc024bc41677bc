"""Benchmarks: `python -m bench TARGET [NAME...]`. docs/benchmarks.md has the method and the figures."""
