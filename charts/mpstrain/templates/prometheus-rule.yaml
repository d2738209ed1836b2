{{- $values := .Values.prometheusRule }}
{{- if $values.enabled }}
{{- $runbook := printf "%s/troubleshooting.md" ($values.docsUrl | trimSuffix "/") }}
{{- /* The PodMonitor's job tells this release from another. The job of any other scrape is not known here. */}}
{{- $job := printf "job=\"%s/%s\"" .Release.Namespace (include "mpstrain.name" .) }}
{{- $own := ternary $job "job!=\"\"" .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "mpstrain.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (include "mpstrain.labels" . | fromYaml) $values.labels | toJson }}
spec:
  groups:
    - name: mpstrain
      rules:
        - alert: MpstrainRunStuck
          # The reason is left out, because each change of it would start the 30 minutes again.
          expr: max by (namespace, run) (mpstrain_operator_run_info{ {{- $own }}, phase="Pending"})
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: A run has been Pending for 30 minutes.
            description: {{`"Run {{ $labels.namespace }}/{{ $labels.run }} has been Pending for 30 minutes."`}}
            runbook_url: {{ printf "%s#mpstrainrunstuck" $runbook | quote }}

        - alert: MpstrainRunsFailing
          # A counter appears at 1, which increase() cannot see. Its time of creation shows that first failure, and
          # stays old when a new Prometheus or a gap in the scrapes makes an old counter look new.
          expr: |
            group by (namespace, reason) (
              time() - max_over_time(mpstrain_operator_failed_runs_created{ {{- $own }}}[1h]) < 3600
              or increase(mpstrain_operator_failed_runs_total{ {{- $own }}}[1h]) > 0
            )
          labels: {severity: warning}
          annotations:
            summary: A run has failed in the last hour.
            description: {{`"A run in {{ $labels.namespace }} has failed as {{ $labels.reason }} in the last hour."`}}
            runbook_url: {{ printf "%s#mpstrainrunsfailing" $runbook | quote }}

        - alert: MpstrainGpuHeldWithoutProgress
          # The clock starts at the later of the two times. A trainer may take 30 minutes to start.
          expr: |
            time() - max by (namespace, run) (
              (
                mpstrain_operator_run_last_progress_timestamp_seconds{ {{- $own }}}
                > mpstrain_operator_run_gpu_held_since_timestamp_seconds{ {{- $own }}}
              )
              or mpstrain_operator_run_gpu_held_since_timestamp_seconds{ {{- $own }}}
            ) > 45 * 60
          # An operator that was away needs a moment to learn of the progress that it missed.
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: A run has held a GPU for 45 minutes without progress.
            description: >-
              {{`Run {{ $labels.namespace }}/{{ $labels.run }} has held a GPU`}}
              {{`for {{ $value | humanizeDuration }} without progress.`}}
            runbook_url: {{ printf "%s#mpstraingpuheldwithoutprogress" $runbook | quote }}

        - alert: MpstrainMpsLost
          # It counts pods, because a retry usually saves the run.
          expr: |
            group by (namespace) (
              time() - max_over_time(mpstrain_operator_failed_attempts_created{ {{- $own }}, reason="MpsLost"}[1h]) < 3600
              or increase(mpstrain_operator_failed_attempts_total{ {{- $own }}, reason="MpsLost"}[1h]) > 0
            )
          labels: {severity: warning}
          annotations:
            summary: A trainer has lost MPS in the last hour.
            description: {{`"A trainer in {{ $labels.namespace }} has lost its MPS daemon or server in the last hour."`}}
            runbook_url: {{ printf "%s#mpstrainmpslost" $runbook | quote }}

        - alert: MpstrainOperatorDown
          expr: absent(mpstrain_operator_watches_healthy{ {{- $own }}} == 1)
          for: 5m
          labels: {severity: critical, namespace: {{ .Release.Namespace | quote }}}
          annotations:
            summary: The mpstrain operator is down.
            description: For 5 minutes, no operator in {{ .Release.Namespace }} has reported healthy watches.
            runbook_url: {{ printf "%s#mpstrainoperatordown" $runbook | quote }}
{{- end }}
