"""This private package holds the built-in tasks, the Gymnasium adapter, and the loader for a user's own task."""
