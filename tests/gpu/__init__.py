"""`make gpu-check`: the checks that need a real GPU."""
