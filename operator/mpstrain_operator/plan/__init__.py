"""Decides what a run's status is and what to do about it, with no I/O and no clock of its own.

A decision follows from the observed state alone, so a missed or repeated event changes nothing. `planner.py` applies
the policies in order, and each file beside it holds those about one thing.
"""
