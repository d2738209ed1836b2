"""This private package holds thin commands. Each imports its work when it runs, so that `--help` needs no torch."""
