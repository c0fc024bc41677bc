"""Which process runs what: `run`, the training loop of each mode, ranks, and evaluation."""
