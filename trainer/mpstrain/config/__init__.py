"""This private package turns what a user asks for into a run's `Config`. It needs no torch.

`request.py` holds what was asked for, and `resolve.py` fills in the rest.
"""
