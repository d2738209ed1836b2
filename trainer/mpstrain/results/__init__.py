"""This private package covers what a run leaves in its directory, and what can be made from that."""
