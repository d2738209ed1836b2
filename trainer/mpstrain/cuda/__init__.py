"""This private package finds the GPU that a name means, and sends work to it at little cost to the host."""
