"""Private. What trainer, operator and stored files agree on. Imports nothing heavier than pydantic."""
