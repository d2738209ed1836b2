# Proves that CUDA MPS works on a GPU node, and stops. It needs no storage.
apiVersion: mpstrain.dev/v1alpha1
kind: CudaMpsTraining
metadata:
  name: probe
spec:
  probeOnly: true
