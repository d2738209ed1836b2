"""Lets `python -m mpstrain_operator` stand for the `mpstrain-operator` command."""

from mpstrain_operator.main import main

main()
