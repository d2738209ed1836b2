"""This package holds the collector, which steps the environments in its own process, and the learner's client."""
