"""This private package wraps what the operating system gives a run: processes, shared memory, limits and files."""
