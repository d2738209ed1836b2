"""Private. One training run: collector, learner, checkpoints and reporting."""
