"""`python -m mpstrain`, for a checkout that is not installed."""

from mpstrain.cli.main import main

main()
