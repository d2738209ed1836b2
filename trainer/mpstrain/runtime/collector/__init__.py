"""The collector, which steps the environments in a process of its own, and the learner's way to call it."""
