"""Builds the Kubernetes objects that the operator creates for a run. Nothing here talks to the cluster.

`workload.py` lists those objects, and is the place to start reading.
"""
