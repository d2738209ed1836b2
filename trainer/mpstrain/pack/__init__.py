"""Runs several whole trainers side by side on one device. Its own process loads no torch and opens no context."""
