"""Private. What `mpstrain bench` measures."""
