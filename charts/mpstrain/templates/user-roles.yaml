{{- $verbs := dict "view" (list "get" "list" "watch") "edit" (list "get" "list" "watch" "create" "update" "patch" "delete" "deletecollection") }}
{{- range $role, $allowed := $verbs }}
---
# Neither role can write the status, so nobody but the operator can claim evidence.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "mpstrain.name" $ }}-{{ $role }}
  labels:
    {{- include "mpstrain.labels" $ | nindent 4 }}
    {{- if $.Values.rbac.aggregate }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
    {{- end }}
rules:
  - {apiGroups: [mpstrain.dev], resources: [cudampstrainings], verbs: {{ toJson $allowed }}}
{{- end }}
