"""Networks and losses: tensors in, tensors out. No process, env or file."""
