{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "mpstrain.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "mpstrain.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "mpstrain.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- with .Values.networkPolicy.metricsFrom }}
  ingress:
    - from: {{ toJson . }}
      ports: [{port: metrics}]
  {{- end }}
{{- /* A policy covers its own namespace alone, so the trainers get one only where the namespaces are named. */}}
{{- range .Values.operator.namespaces }}
{{- if include "mpstrain.mayExist" (list $ .) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "mpstrain.name" $ }}-trainers
  namespace: {{ quote . }}
  labels: {{- include "mpstrain.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchExpressions: [{key: mpstrain.dev/run, operator: Exists}]
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: report}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ $.Release.Namespace | quote }}}
          podSelector:
            matchLabels: {{- include "mpstrain.selector" $ | nindent 14 }}
        {{- range $.Values.networkPolicy.metricsFrom }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
{{- end }}
{{- end }}
