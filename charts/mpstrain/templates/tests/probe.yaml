{{- $name := printf "%s-test" (include "mpstrain.name" .) }}
{{- $namespace := .Values.test.namespace | default (first (append .Values.operator.namespaces .Release.Namespace)) }}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-weight" "-1" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{ toJson $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  annotations: {{ toJson $hook }}
rules:
  - {apiGroups: [mpstrain.dev], resources: [cudampstrainings], verbs: [create, get, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  annotations: {{ toJson $hook }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  # It stays, for `kubectl logs`.
  annotations: {helm.sh/hook: test, helm.sh/hook-delete-policy: before-hook-creation}
spec:
  restartPolicy: Never
  serviceAccountName: {{ $name }}
  securityContext: {{- include "mpstrain.podSecurity" . | nindent 4 }}
  imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
  nodeSelector: {{ toJson .Values.operator.nodeSelector }}
  tolerations: {{ toJson .Values.operator.tolerations }}
  containers:
    - name: probe
      image: {{ include "mpstrain.image" (list . "operator") | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command: [python, -m, mpstrain_operator.helm_test]
      args: [{{ quote $namespace }}, {{ quote .Values.test.timeoutSeconds }}, {{ .Values.test.pullSeconds | int | quote }}]
      resources: {{ toJson .Values.operator.resources }}
      securityContext: {{- include "mpstrain.containerSecurity" . | nindent 8 }}
