"""A real Kubernetes cluster for the tests and the demo, which docs/contributing.md describes."""
