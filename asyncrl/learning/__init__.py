"""What algorithms are made of: the context, batches, returns, optimizers, targets, replay and devices."""
