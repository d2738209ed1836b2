"""This package holds the learner, which trains the agent from replay in the main process, and its checkpoints."""
