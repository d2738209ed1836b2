image:
  # Required: where `make images REGISTRY=... PUSH=1` put the three images, such as registry.example.com/team.
  registry: ""
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # For the operator's own pod. Runs use runDefaults.imagePullSecrets, from their own namespace.
  pullSecrets: []
  # A digest, sha256:..., wins over the tag.
  operator: {repository: mpstrain-operator, digest: ""}
  mps: {repository: mpstrain-mps, digest: ""}
  trainer: {repository: mpstrain-trainer, digest: ""}

gpu:
  # How two containers get one GPU: auto, dra, devicePlugin or inContainer. See docs/allocation.md.
  allocation: auto
  deviceClassName: gpu.nvidia.com
  resourceName: nvidia.com/gpu
  # Used with the device plugin, if the cluster has it. Empty: never.
  runtimeClassName: nvidia
  # For a driver whose MPS server needs it. The `restricted` and `baseline` profiles then refuse MPS runs.
  hostPID: false

# docs/production.md has the values for each platform.
platform:
  # True: pods name no UID or group, because the cluster assigns them. auto: true on OpenShift.
  assignedUserIds: auto
  # False: the operator adds no affinity of its own to a pod, as GKE Autopilot demands.
  affinityRules: true

# What a run gets where it says nothing.
runDefaults:
  resources:
    requests: {cpu: "2", memory: 8Gi}
    limits: {cpu: "4", memory: 16Gi}
  sidecarResources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {cpu: "1", memory: 2Gi}
  # A run's own are added to these two.
  tolerations: []
  imagePullSecrets: []
  # Empty: the cluster's default class.
  storageClassName: ""
  storageSize: 20Gi
  runAsUser: 65532
  fsGroup: 65532
  shmSize: 1Gi
  terminationGracePeriodSeconds: 120
  # A run's own spec.pod.nodeSelector is laid over this one, key by key.
  nodeSelector: {}
  priorityClassName: ""
  # Empty: Kubernetes' own.
  schedulerName: ""
  # The Kueue queue of a run that has no queue label. Each namespace needs a LocalQueue of this name.
  queueName: ""
  # These three also apply to runs that exist already. null: no limit.
  # A run that has no startDeadlineSeconds fails once it has held a GPU for this long with no trainer started.
  gpuStartSeconds: 3600
  startDeadlineSeconds: null
  ttlSecondsAfterFinished: null

operator:
  # Empty: every namespace. Otherwise the operator has rights in these alone.
  namespaces: []
  workers: 32
  # How often a running trainer is asked for its progress.
  progressSeconds: 10
  # How often the watches are checked against a real list.
  relistSeconds: 60
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {cpu: "1", memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

crd:
  # An uninstall keeps the CRD, and with it every run. With false, apply the chart's crd.yaml yourself.
  install: true

rbac:
  # Adds runs to Kubernetes' own view, edit and admin roles.
  aggregate: true

# Needs the Prometheus operator. It covers this operator and the trainers.
podMonitor:
  enabled: false
  labels: {}

# Alerts, which need the Prometheus operator too. See docs/monitoring.md.
prometheusRule:
  enabled: false
  labels: {}
  # Where you serve this project's docs folder. Each alert links to its section of troubleshooting.md there.
  docsUrl: docs

# A ConfigMap that Grafana's sidecar loads as a dashboard.
dashboard:
  enabled: false
  labels: {}

# Lets only the operator and these peers reach the operator's and the trainers' ports.
networkPolicy:
  enabled: false
  # As in a NetworkPolicy's `from`, such as Prometheus's namespace.
  metricsFrom: []

test:
  # Where `helm test` makes its probeOnly run. Empty: the first of operator.namespaces, or else the release's.
  namespace: ""
  # The time that the run has, a new node's start included, and the time that its images' pull has besides.
  timeoutSeconds: 600
  pullSeconds: 1800
