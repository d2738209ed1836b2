"""Off-policy robot training that proves CUDA MPS is in effect.

`mpstrain.env`, the interface for your own task, is the only public module. The rest is private.
"""

__version__ = "0.1.0"
