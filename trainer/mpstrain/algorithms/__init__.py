"""This private package has one file for each algorithm, the networks they share, and one way to run updates."""
