"""Shared memory and worker processes. Imports numpy, and neither torch nor gymnasium."""
