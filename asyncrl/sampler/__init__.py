"""Stepping envs into shared buffers. Imports gymnasium, and never torch."""
