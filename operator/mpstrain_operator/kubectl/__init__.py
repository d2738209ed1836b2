"""Private. `kubectl mpstrain`. It works through kubectl itself, so every context and login applies."""
