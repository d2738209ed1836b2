# A Unitree G1 learns to walk on MuJoCo Warp, with the task's own algorithm and recipe.
apiVersion: mpstrain.dev/v1alpha1
kind: CudaMpsTraining
metadata:
  name: g1-walk
spec:
  task: g1_walk_flat
  startDeadlineSeconds: 1800
  ttlSecondsAfterFinished: 604800
