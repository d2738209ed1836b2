"""This private package carries out one training run, with its collector, learner, checkpoints and reporting."""
