# Tracks a clip from a claim, waits its turn in Kueue, and logs to Weights & Biases.
apiVersion: mpstrain.dev/v1alpha1
kind: CudaMpsTraining
metadata:
  name: g1-tracking-queued
  labels:
    kueue.x-k8s.io/queue-name: robotics
spec:
  task: g1_motion_tracking
  overrides:
    env.motion_file: /clips/dance.npz
    training.logger: wandb
  storage:
    size: 40Gi
  pod:
    mounts:
      - {claimName: clips, mountPath: /clips}
    env:
      - name: WANDB_API_KEY
        valueFrom:
          secretKeyRef: {name: wandb, key: api-key}
