"""Private. What the operating system gives a run: processes, shared memory, limits, durable files."""
