{{- /* A template, because Helm never upgrades what lies in crds/. */}}
{{- if .Values.crd.install }}
{{ .Files.Get "crd.yaml" }}
{{- end }}
