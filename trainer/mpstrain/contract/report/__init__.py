"""Defines what a run tells the outside: its evidence, its summary and report, and the reasons why it can fail."""
