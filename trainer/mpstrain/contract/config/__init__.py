"""Defines the trainer's keys: what a user may set, and how a request becomes checked settings."""
