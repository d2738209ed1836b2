"""This private package sends work to a GPU at little cost to the host: compiled, as CUDA graphs, from pinned memory."""
