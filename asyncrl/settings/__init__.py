"""The settings of a run: their schema, the presets, and the pure function that resolves them."""
