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
      # A metric about runs has the runs' namespace, which the operator's own must not replace.
      honorLabels: true
      # The operator and the trainers answer only a caller that knows their pod's UID.
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_uid], targetLabel: __param_token}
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
      # A trainer runs users' code, so it may neither choose its labels nor speak for the operator.
      honorLabels: false
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_uid], targetLabel: __param_token}
      metricRelabelings:
        - {action: drop, sourceLabels: [__name__], regex: "mpstrain_operator_.*"}
{{- end }}
