"""This private package alone knows a run directory: its layout, its stored formats and their migrations."""
