"""This private package works out which GPU a name means, and tells each simulator. It imports no torch."""
