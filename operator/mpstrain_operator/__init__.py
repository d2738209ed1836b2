"""The Kubernetes operator, which runs each CudaMpsTraining as one Job and records the evidence in its status.

`controller` does all the I/O. It asks `plan`, which is pure, what should happen, and `manifests` for the objects to
create. The command `mpstrain-operator` is public; these modules are private.

Three words are kept apart. A *run* is one training from start to end, the *resource* is the CudaMpsTraining object that
describes it, and the *run directory* is the folder that holds its results.
"""
