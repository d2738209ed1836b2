"""This private package holds the benchmarks that `mpstrain bench` runs."""
