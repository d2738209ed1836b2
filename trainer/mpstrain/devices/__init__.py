"""Private. Which GPU a name means, and how each simulator is told. It imports no torch."""
