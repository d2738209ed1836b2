{{- define "mpstrain.name" -}}
{{ ternary .Release.Name (printf "%s-mpstrain" .Release.Name) (contains "mpstrain" .Release.Name) | trunc 50 | trimSuffix "-" }}
{{- end }}

{{- define "mpstrain.selector" -}}
app.kubernetes.io/name: mpstrain-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "mpstrain.labels" -}}
{{ include "mpstrain.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the root and one of operator, mps and trainer. */}}
{{- define "mpstrain.image" -}}
{{- $root := first . }}
{{- $images := $root.Values.image }}
{{- $image := get $images (last .) }}
{{- $registry := required "set image.registry to where you pushed the images: see the README" $images.registry }}
{{- $version := ternary (printf "@%s" $image.digest) (printf ":%v" ($images.tag | default $root.Chart.AppVersion)) (ne $image.digest "") }}
{{- printf "%s/%s%s" (trimSuffix "/" $registry) $image.repository $version }}
{{- end }}

{{/* Takes the root and a namespace, and is empty if that is known not to exist. `helm template` sees no cluster. */}}
{{- define "mpstrain.mayExist" -}}
{{- if or (not (last .)) (eq (last .) (first .).Release.Namespace) (not (lookup "v1" "Namespace" "" "kube-system")) (lookup "v1" "Namespace" "" (last .)) }}true{{ end }}
{{- end }}

{{- define "mpstrain.assignedUserIds" -}}
{{- $value := .Values.platform.assignedUserIds | toString }}
{{- ternary (.Capabilities.APIVersions.Has "security.openshift.io/v1") $value (eq $value "auto") }}
{{- end }}

{{- define "mpstrain.settings" -}}
{{- $assigned := eq (include "mpstrain.assignedUserIds" .) "true" }}
{{- $platform := dict "assignedUserIds" $assigned "affinityRules" .Values.platform.affinityRules }}
{{- $images := dict "trainer" (include "mpstrain.image" (list . "trainer")) "mps" (include "mpstrain.image" (list . "mps")) "pullPolicy" .Values.image.pullPolicy }}
{{- $own := pick .Values.operator "namespaces" "workers" "progressSeconds" "relistSeconds" }}
{{- $_ := set $own "ledger" (printf "%s/%s-usage" .Release.Namespace (include "mpstrain.name" .)) }}
{{- merge (dict "images" $images "gpu" .Values.gpu "platform" $platform "runDefaults" .Values.runDefaults) $own | toPrettyJson }}
{{- end }}

{{- define "mpstrain.podSecurity" -}}
runAsNonRoot: true
{{- if ne (include "mpstrain.assignedUserIds" .) "true" }}
runAsUser: 65532
runAsGroup: 65532
{{- end }}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "mpstrain.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}
