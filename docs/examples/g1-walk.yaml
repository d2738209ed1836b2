# A Unitree G1 learns to walk on MuJoCo Warp, in varied worlds so that it may carry over to a real robot.
apiVersion: mpstrain.dev/v1alpha1
kind: CudaMpsTraining
metadata:
  name: g1-walk
spec:
  algorithm: flashsac
  task: g1_walk_flat
  iterations: 5000
  overrides:
    algo.use_symmetry: true
    env.randomize.friction: [0.5, 1.25]
    env.randomize.mass: [0.9, 1.1]
    env.randomize.center_of_mass: 0.03
    env.randomize.gains: [0.9, 1.1]
    env.randomize.push_speed: 0.5
    env.randomize.action_delay: 1
  startDeadlineSeconds: 1800
  ttlSecondsAfterFinished: 604800
