"""This private package reads motion clips in the layouts that people have, for any robot with a free base."""
