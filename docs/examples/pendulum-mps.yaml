# The smallest run under MPS. A GPU and MPS are the defaults.
apiVersion: mpstrain.dev/v1alpha1
kind: CudaMpsTraining
metadata:
  name: pendulum-mps
spec:
  task: pendulum
  storage:
    size: 1Gi
