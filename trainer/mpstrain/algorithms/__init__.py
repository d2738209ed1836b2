"""Private. One file for each algorithm, over shared networks and one way to run updates."""
