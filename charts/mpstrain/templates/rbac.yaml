{{- $name := include "mpstrain.name" . }}
{{- $unique := printf "%s-%s" $name .Release.Namespace }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "mpstrain.labels" . | nindent 4 }}
{{- range $namespace := .Values.operator.namespaces | default (list "") }}
{{- if include "mpstrain.mayExist" (list $ $namespace) }}
{{- $kind := ternary "ClusterRole" "Role" (eq $namespace "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $unique }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "mpstrain.labels" $ | nindent 4 }}
rules:
  # It patches one annotation, from which a run can be restored.
  - {apiGroups: [mpstrain.dev], resources: [cudampstrainings], verbs: [get, list, watch, patch]}
  # OpenShift asks for this before a Job may hold back its run's deletion.
  - {apiGroups: [mpstrain.dev], resources: [cudampstrainings/finalizers], verbs: [update]}
  - {apiGroups: [mpstrain.dev], resources: [cudampstrainings/status], verbs: [patch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, delete]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, create]}
  # A run on a shared claim gets a bookmark, by which its results are found once it is gone.
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [limitranges], verbs: [list]}
  - {apiGroups: [""], resources: [events], verbs: [list, create]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [create]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $unique }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "mpstrain.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $unique }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- end }}
---
# The operator makes the ledger of GPU time itself, so that an upgrade or an uninstall leaves it alone.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-usage
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "mpstrain.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $name }}-usage], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-usage
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "mpstrain.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-usage}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
# To see how the cluster hands out GPUs, and which nodes have one. These objects have no namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $unique }}-classes
  labels: {{- include "mpstrain.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list]}
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses]
    resourceNames: [{{ .Values.gpu.deviceClassName | quote }}]
    verbs: [get]
  {{- with .Values.gpu.runtimeClassName }}
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], resourceNames: [{{ quote . }}], verbs: [get]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $unique }}-classes
  labels: {{- include "mpstrain.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $unique }}-classes}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
