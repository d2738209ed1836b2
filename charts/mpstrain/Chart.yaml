apiVersion: v2
name: mpstrain
description: Train robots on Kubernetes, with proof that CUDA MPS was in effect
type: application
version: 0.3.0
appVersion: 0.3.0
# Native sidecars and podReplacementPolicy. gpu.allocation=dra needs 1.34.
kubeVersion: ">=1.30.0-0"
keywords: [reinforcement-learning, robotics, gpu, cuda-mps]
