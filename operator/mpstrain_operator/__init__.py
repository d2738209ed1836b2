"""Private. The operator: it watches (`watches`), plans without I/O (`plan`), and writes (`reconciler`)."""
