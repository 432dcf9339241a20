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
          expr: max by (namespace, app_id, reason) (dapr_runtime_workflow_stalled_instances{reason!="HISTORY_TAMPERED"}) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: {{ "Workflows of {{ $labels.app_id }} are stalled as {{ $labels.reason }}." | quote }}
            description: {{ "`perdure workflow list --filter-stall-reason {{ $labels.reason }}` lists them with their remedy." | quote }}
        - alert: PerdureHistoryTampered
          # The counter also sees a finished workflow, which cannot stall.
          expr: |-
            max by (namespace, app_id) (
              dapr_runtime_workflow_stalled_instances{reason="HISTORY_TAMPERED"}
                or
              increase(dapr_runtime_workflow_signature_failure_count[15m])
            ) > 0
          labels: {severity: critical}
          annotations:
            summary: {{ "Stored workflows of {{ $labels.app_id }} do not match their signatures." | quote }}
            description: They do not run. Find out who wrote to the state store, or whether a root certificate is missing.
        - alert: PerdureScheduleProblem
          # A schedule's series begins at its first problem, which `increase` alone would miss.
          expr: |-
            sum by (namespace, app_id, schedule, cause) (
              increase(dapr_runtime_workflow_schedule_problem_count[15m]) > 0
                or
              (dapr_runtime_workflow_schedule_problem_count unless dapr_runtime_workflow_schedule_problem_count offset 15m)
            )
          labels: {severity: warning}
          annotations:
            summary: {{ "The schedule {{ $labels.schedule }} of {{ $labels.app_id }} could not start a run." | quote }}
            description: {{ "`perdure schedule get {{ $labels.schedule }}` shows the cause." | quote }}
    - name: perdure-storage
      rules:
        - alert: PerdureStateStoreUnreachable
          expr: min by (namespace, app_id) (dapr_runtime_workflow_state_store_reachable) == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: {{ "A sidecar of {{ $labels.app_id }} cannot reach its state store." | quote }}
            description: Its workflows wait, and calls fail. The sidecar's log has the store's error.
        - alert: PerdureStateStoreFull
          expr: max by (namespace, app_id) (dapr_runtime_workflow_state_store_full) == 1
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: {{ "The state store of {{ $labels.app_id }} is full." | quote }}
            description: Its workflows wait, and calls fail. Give it more room, or purge finished workflows.
        - alert: PerdureEtcdFull
          expr: sum by (namespace) (increase(perdure_scheduler_etcd_full_total[15m])) > 0
          labels: {severity: warning}
          annotations:
            summary: The schedulers found etcd over its storage quota.
            description: They free its space, and work may run late. If this comes back, raise etcd's quota.
        - alert: PerdureEtcdSpaceLow
          expr: max by (namespace) (perdure_scheduler_etcd_size_bytes) > 0.8 * {{ .Values.etcd.external.quotaGiB | default 2 }} * 2^30
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: etcd's database is over 80% of its quota.
            description: When it is full the schedulers free its space, and work runs late meanwhile.
    - name: perdure-backlog
      rules:
        - alert: PerdureBacklogUnserved
          expr: |-
            sum by (namespace, app_id) (dapr_scheduler_workflow_backlog{state=~"waiting|due|undelivered"}) > 0
              unless
            sum by (namespace, app_id) (dapr_scheduler_workflow_backlog{state="running"}) > 0
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: {{ "{{ $labels.app_id }} has work, and is running none." | quote }}
            description: Look for an app with no replica or no worker, and for a caller that has its ID wrong.
        - alert: PerdureBacklogOld
          expr: max by (namespace, app_id) (dapr_runtime_workflow_backlog_oldest_wait_seconds) > 600
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: {{ "Work of {{ $labels.app_id }} has been queued for over 10 minutes." | quote }}
            description: Add replicas, or raise the limit that holds it back.
    - name: perdure-control-plane
      rules:
        - alert: PerdureSchedulerUnavailable
          expr: |-
            absent(sum(perdure_scheduler_partitions) >= 32)
              or
            absent(sum(dapr_scheduler_placement_leader and perdure_scheduler_partitions) >= 1)
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: The schedulers are down, cannot use etcd, or are not being scraped.
            description: Timers wait, and no sidecar can join. A scheduler's log has the cause.
        - alert: PerdureSchedulerReplicaDown
          expr: absent(count(perdure_scheduler_partitions > 0) >= {{ include "perdure.replicas" (list $ "scheduler") }})
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: A scheduler replica is down, or cannot use etcd.
            description: The others do its work. Look at its pod.
        - alert: PerdureSidecarMissesScheduler
          expr: |-
            min by (namespace, app_id) (dapr_runtime_workflow_schedulers_connected)
              < scalar(count(perdure_scheduler_partitions > 0))
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: {{ "A sidecar of {{ $labels.app_id }} does not reach every running scheduler." | quote }}
            description: Its timers are late. Check the NetworkPolicies, or restart a pod that is older than a scheduler.
        {{- if not .Values.etcd.external.endpoints }}
        - alert: PerdureEtcdMemberDown
          expr: absent(count(etcd_server_has_leader{pod=~"perdure-etcd-.*"} == 1) >= {{ include "perdure.replicas" (list $ "etcd") }})
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: An etcd member is down, or has no leader.
            description: etcd needs more than half of its members. Look at the member's pod and volume.
        {{- end }}
        - alert: PerdureOperatorDown
          expr: absent(process_start_time_seconds{pod=~"perdure-operator-.*"})
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No operator replica is running, or none is being scraped.
            description: No pod with a sidecar can start, and certificates are not renewed.
        - alert: PerdurePodsWithoutSidecar
          expr: max(perdure_operator_pods_without_sidecar) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Some pods ask for a sidecar and have none.
            description: An Event names each of them. Restart them.
        - alert: PerdureAuthorityReplacementWaiting
          expr: max(perdure_operator_authority_waiting) > 0
          for: 1h
          labels: {severity: warning}
          annotations:
            summary: The replacement of the certificate authority is held up.
            description: The old authority is still trusted. Find out what the replacement waits for.
{{- end }}
