"""Private. Decides, with no I/O and no clock of its own, what a run's status is and what to write."""
