"""Checks on real simulators, each in an environment of its own. They download and compile too much for CI.

No file here is named `test_*.py`, so the ordinary run of pytest leaves them out.
"""
