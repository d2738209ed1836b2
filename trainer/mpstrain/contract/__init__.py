"""This private package defines what the trainer, the operator and stored files agree on.

It imports nothing heavier than pydantic.
"""
