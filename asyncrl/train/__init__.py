"""Who runs where: Hogwild, the trainer, replay, many ranks; run folders and checkpoints."""
