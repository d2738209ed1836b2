image:
  # This is required. It is where `make images REGISTRY=... PUSH=1` put the three images, such as registry.example.com/team.
  registry: ""
  # If this is empty, the tag is the chart's appVersion.
  tag: ""
  # This is the images' pull policy.
  pullPolicy: IfNotPresent
  # These are for the operator's own pod. Runs use runDefaults.imagePullSecrets, from their own namespace.
  pullSecrets: []
  # This is the operator's image. A digest, sha256:..., wins over the tag.
  operator: {repository: mpstrain-operator, digest: ""}
  # This is the MPS sidecar's image.
  mps: {repository: mpstrain-mps, digest: ""}
  # This is the trainer's image.
  trainer: {repository: mpstrain-trainer, digest: ""}

gpu:
  # This says how two containers get one GPU: auto, dra, devicePlugin or inContainer. See docs/allocation.md.
  allocation: auto
  # With DRA, a run claims a GPU of this DeviceClass.
  deviceClassName: gpu.nvidia.com
  # With the device plugin, a run requests this resource.
  resourceName: nvidia.com/gpu
  # With the device plugin, pods get this RuntimeClass if the cluster has it. If this is empty, they get none.
  runtimeClassName: nvidia
  # This is for a driver whose MPS server needs it. The `restricted` and `baseline` profiles then refuse MPS runs.
  hostPID: false

# docs/production.md has the values for each platform.
platform:
  # If this is true, pods name no UID or group, because the cluster assigns them. auto means true on OpenShift.
  assignedUserIds: auto
  # If this is false, the operator adds no affinity of its own to a pod, as GKE Autopilot demands.
  affinityRules: true

# A run gets these where it says nothing.
runDefaults:
  # These are the trainer's, for each member.
  resources:
    requests: {cpu: "2", memory: 8Gi}
    limits: {cpu: "4", memory: 16Gi}
  # These are the MPS sidecar's.
  sidecarResources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {cpu: "1", memory: 2Gi}
  # A run's own tolerations are added to these.
  tolerations: []
  # A run's own pull secrets are added to these.
  imagePullSecrets: []
  # If this is empty, a run's claim has the cluster's default class.
  storageClassName: ""
  # This is the size of a run's claim, for each member.
  storageSize: 20Gi
  # A run's containers have this UID.
  runAsUser: 65532
  # A run's volumes belong to this group.
  fsGroup: 65532
  # This is the size of /dev/shm, for each member.
  shmSize: 1Gi
  # A run that is stopped has this long to write its checkpoint.
  terminationGracePeriodSeconds: 120
  # A run's own spec.pod.nodeSelector is laid over this one, key by key.
  nodeSelector: {}
  # A run's pods have this PriorityClass.
  priorityClassName: ""
  # If this is empty, Kubernetes' own scheduler places the runs.
  schedulerName: ""
  # This is the Kueue queue of a run that has no queue label. Each namespace needs a LocalQueue of this name.
  queueName: ""
  # A run that has no startDeadlineSeconds fails once it has held a GPU for this long with no trainer started.
  # This and the next two also apply to runs that exist already, and null means no limit.
  gpuStartSeconds: 3600
  # A run fails if its trainer has not started after this long.
  startDeadlineSeconds: null
  # A run's Job and pods are removed this long after it has ended.
  ttlSecondsAfterFinished: null

operator:
  # The operator has rights in these namespaces alone. If this is empty, it serves all.
  namespaces: []
  # It works on this many runs at once.
  workers: 32
  # It asks a running trainer for its progress this often.
  progressSeconds: 10
  # It checks its watches against a real list this often.
  relistSeconds: 60
  # These are the operator's own.
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {cpu: "1", memory: 1Gi}
  # The operator's pod has this node selector.
  nodeSelector: {}
  # The operator's pod has these tolerations.
  tolerations: []
  # The operator's pod has this PriorityClass.
  priorityClassName: ""

crd:
  # An uninstall keeps the CRD, and with it every run. With false, apply the chart's crd.yaml yourself.
  install: true

rbac:
  # This adds runs to Kubernetes' own view, edit and admin roles.
  aggregate: true

podMonitor:
  # This has Prometheus scrape the operator and the trainers. It needs the Prometheus operator.
  enabled: false
  # Put here the labels by which your Prometheus selects PodMonitors.
  labels: {}

prometheusRule:
  # This adds the alerts of docs/monitoring.md. It needs the Prometheus operator.
  enabled: false
  # Put here the labels by which your Prometheus selects rules.
  labels: {}
  # This is where you serve this project's docs folder. Each alert links to its section of troubleshooting.md there.
  docsUrl: docs

dashboard:
  # This adds a ConfigMap that Grafana's sidecar loads as a dashboard.
  enabled: false
  # Put here any further labels by which that sidecar selects it.
  labels: {}

networkPolicy:
  # This lets only the operator and the peers in metricsFrom reach the operator's and the trainers' ports.
  enabled: false
  # These are written as in a NetworkPolicy's `from`, and name Prometheus's namespace, for example.
  metricsFrom: []

test:
  # `helm test` makes its probeOnly run here. If this is empty, that is the first of operator.namespaces, or else the release's.
  namespace: ""
  # The run has this long, a new node's start included.
  timeoutSeconds: 600
  # Pulling its images may take this long besides.
  pullSeconds: 1800
