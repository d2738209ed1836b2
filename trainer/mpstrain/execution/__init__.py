"""Private. How work reaches a GPU at little cost to the host: compiled, as CUDA graphs, from pinned memory."""
