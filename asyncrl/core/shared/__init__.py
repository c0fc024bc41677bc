"""Structures in shared memory: segments, rings, stores, optimizers and the replay memory."""
