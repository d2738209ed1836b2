"""Private. CUDA MPS: the control client, the probe and its watch, and the daemon's supervisor. No torch."""
