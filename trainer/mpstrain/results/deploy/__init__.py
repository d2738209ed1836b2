"""Takes a policy to a robot: the exports for the controllers that robots have, and `sim2sim`, the gate before them."""
