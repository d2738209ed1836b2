# Needs no GPU, and learns in under a minute. Try a new cluster with this first.
apiVersion: mpstrain.dev/v1alpha1
kind: CudaMpsTraining
metadata:
  name: pendulum-cpu
spec:
  task: pendulum
  device: cpu
  storage:
    size: 1Gi
  pod:
    resources:
      requests: {cpu: "1", memory: 2Gi}
