apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "mpstrain.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "mpstrain.labels" . | nindent 4 }}
data:
  settings.json: |
    {{- include "mpstrain.settings" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "mpstrain.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "mpstrain.labels" . | nindent 4 }}
spec:
  # Two operators at once are harmless, so there is no leader election.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "mpstrain.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "mpstrain.labels" . | nindent 8 }}
      annotations:
        checksum/settings: {{ include "mpstrain.settings" . | sha256sum | quote }}
    spec:
      serviceAccountName: {{ include "mpstrain.name" . }}
      # As PID 1, the operator would lose a SIGTERM that comes before it has a handler.
      shareProcessNamespace: true
      securityContext: {{- include "mpstrain.podSecurity" . | nindent 8 }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.operator.nodeSelector }}
      tolerations: {{ toJson .Values.operator.tolerations }}
      priorityClassName: {{ .Values.operator.priorityClassName | quote }}
      containers:
        - name: operator
          image: {{ include "mpstrain.image" (list . "operator") | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [--settings=/etc/mpstrain/settings.json, --host=$(POD_IP), --port=8080]
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: MPSTRAIN_METRICS_TOKEN, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
          ports:
            - {name: metrics, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 10
          resources: {{ toJson .Values.operator.resources }}
          securityContext: {{- include "mpstrain.containerSecurity" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: settings, mountPath: /etc/mpstrain, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: settings, configMap: {name: {{ include "mpstrain.name" . }}}}
        - {name: tmp, emptyDir: {}}
