{{- $values := .Values.dashboard }}
{{- if $values.enabled }}
{{- $forGrafana := dict "grafana_dashboard" "1" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "mpstrain.name" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (include "mpstrain.labels" . | fromYaml) $values.labels $forGrafana | toJson }}
data:
  mpstrain.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
