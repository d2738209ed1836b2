"""This private package holds the Unitree G1 tasks, each written once for both simulators."""
