"""Private. What a run leaves in its directory, and what can be made from it."""
