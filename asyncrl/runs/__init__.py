"""What is on disk: the run folder, checkpoints and their migrations, metrics and plots."""
