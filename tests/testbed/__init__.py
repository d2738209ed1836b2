"""A real one-node Kubernetes cluster for the tests and the demo; see docs/testbed.md."""
