"""Private. The Unitree G1 tasks, each written once for both simulators."""
