"""This private package holds CUDA MPS's control client, the probe and its watch, and the daemon's supervisor.

It imports no torch.
"""
