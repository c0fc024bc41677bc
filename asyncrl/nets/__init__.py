"""Policies and their parts, as ordinary torch modules. `native` speeds them up on a CPU."""
