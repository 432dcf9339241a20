{{- if .Values.monitoring.prometheusRule -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "perdure.monitoringMetadata" (list $ "alerts") | nindent 2 }}
spec:
  groups:
    - name: perdure-fast-path
      rules:
        - alert: PerdureJanitorRescuedWorkflow
          expr: |-
            sum by (app_id) (
              increase(dapr_runtime_workflow_local_wake_count{status=~"janitor_recovered|janitor_fold_recovered"}[15m])
            ) > 0
          labels: {severity: warning}
          annotations:
            summary: {{ "Workflows of {{ $labels.app_id }} made no progress until the janitor woke them." | quote }}
            description: They ran late. Look for sidecars that crashed and for state store errors.
        - alert: PerdureActivityDispatchLost
          expr: |-
            sum by (app_id) (
              increase(dapr_runtime_workflow_local_activity_count{status=~"janitor_redispatched|janitor_redispatch_escalated|escalated"}[15m])
            ) > 0
          labels: {severity: warning}
          annotations:
            summary: {{ "Activities of {{ $labels.app_id }} were sent again or handed to the scheduler." | quote }}
            description: They may have run twice. Look for workers that disconnected and pods that restarted.
        - alert: PerdureFoldedCompletionsRefused
          expr: |-
            sum by (app_id) (rate(dapr_runtime_workflow_completions_fold_count{status="fold_nacked"}[5m]))
              /
            sum by (app_id) (rate(dapr_runtime_workflow_completions_fold_count[5m])) > 0.05
          labels: {severity: warning}
          annotations:
            summary: {{ "{{ $labels.app_id }} is refusing over 5% of its folded activity results." | quote }}
            description: Their senders retry. Look for an overloaded sidecar or state store, and for turns that fail.
    - name: perdure-workflows
      rules:
        - alert: PerdureWorkflowsStalled
          expr: max by (namespace, app_id, reason) (dapr_runtime_workflow_stalled_instances) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: {{ "Workflows of {{ $labels.app_id }} are stalled as {{ $labels.reason }}." | quote }}
            description: {{ "`perdure workflow list --filter-stall-reason {{ $labels.reason }}` lists them with their remedy." | quote }}
{{- end }}
