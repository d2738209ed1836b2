"""Does all of the operator's I/O.

The watches and the lists feed a cache and a queue. A worker takes a run from the queue and gives it one pass of the
reconciler. `manager.py` wires these together, and `reconciler.py` is the place to start reading.
"""
