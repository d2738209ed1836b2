"""This private package defines what the trainer and the operator agree on: the resource, the report and the reasons.

It imports nothing heavier than pydantic.
"""

VERSION = "0.1.0"
