"""What a run tells the outside: its evidence, its summary and report, and the reasons for which it can fail."""
