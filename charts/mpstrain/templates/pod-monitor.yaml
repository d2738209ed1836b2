{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "mpstrain.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (include "mpstrain.labels" . | fromYaml) .Values.podMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "mpstrain.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "mpstrain.name" . }}-trainers
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (include "mpstrain.labels" . | fromYaml) .Values.podMonitor.labels | toJson }}
spec:
  {{- with .Values.operator.namespaces }}
  namespaceSelector: {matchNames: {{ toJson . }}}
  {{- else }}
  namespaceSelector: {any: true}
  {{- end }}
  selector:
    matchExpressions: [{key: mpstrain.dev/run, operator: Exists}]
  podTargetLabels: [mpstrain.dev/run]
  podMetricsEndpoints:
    - port: report
{{- end }}
