"""Training: stages, the step, checkpoints, and everything distributed."""
