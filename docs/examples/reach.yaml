# Your own task, from the folder beside this file:
#   kubectl mpstrain submit -f docs/examples/reach.yaml --code docs/examples/reach
# or, with no cluster, from inside that folder:
#   mpstrain train -f ../reach.yaml
apiVersion: mpstrain.dev/v1alpha1
kind: CudaMpsTraining
metadata:
  name: reach
spec:
  task: reach_task:Reach
  device: cpu
  iterations: 400
  overrides:
    env.effort_cost: 0.01
    algo.gamma: 0.9
    algo.learning_starts: 20
    algo.algo_params.actor_layers: [64, 64]
    algo.algo_params.critic_layers: [64, 64]
  storage:
    size: 1Gi
