"""Checks on other kernels, builders, versions and systems. They take too long for CI."""
