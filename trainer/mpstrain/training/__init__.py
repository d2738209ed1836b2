"""This private package carries out training. `trainer.py` owns one attempt at a run, and is the place to start."""
