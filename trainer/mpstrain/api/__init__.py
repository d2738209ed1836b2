"""This private package defines what the trainer and the operator agree on: the resource, the report and the reasons.

It imports nothing heavier than pydantic.
"""

# The package, the images and, through `make generate`, the chart all take their version from here.
VERSION = "0.3.0"
