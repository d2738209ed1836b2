"""The `kubectl mpstrain` plugin, which submits runs, watches them and fetches their results.

It is a client of the cluster like any other, and shares only `mpstrain.api` and `mpstrain.config` with the operator.
Its commands are public; its modules are private.
"""
