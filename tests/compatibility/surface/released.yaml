# Written from c8f8cdb by `python -m tests.compatibility.surface`. Do not edit.
cluster:
  GET /perdure/v1/counts:
  - .byStallReason
  - .byStatus
  - .byStatus.CANCELED
  - .byStatus.COMPLETED
  - .byStatus.FAILED
  - .byStatus.PENDING
  - .byStatus.RUNNING
  - .byStatus.STALLED
  - .byStatus.SUSPENDED
  - .byStatus.TERMINATED
  - answers 200
  GET /perdure/v1/explain:
  - .headline
  - .history
  - .history.contributors
  - .history.contributors[].bytes
  - .history.contributors[].count
  - .history.contributors[].label
  - .history.contributors[].share
  - .history.events
  - .history.limitBytes
  - .history.ratio
  - .history.remedy
  - .history.restoredBytes
  - .history.stallRatio
  - .history.storedBytes
  - .history.suggestRatio
  - .history.warnRatio
  - .lastError
  - .lastError.at
  - .lastError.message
  - .lastError.source
  - .lastError.type
  - .moreWaits
  - .waits
  - .waits[].appId
  - .waits[].detail
  - .waits[].instanceId
  - .waits[].kind
  - .waits[].name
  - .waits[].remedy
  - .waits[].since
  - .waits[].until
  - answers 200
  - takes id
  GET /perdure/v1/history:
  - .events
  - .events[].appId
  - .events[].at
  - .events[].detail
  - .events[].eventId
  - .events[].failure
  - .events[].failure.message
  - .events[].failure.stackTrace
  - .events[].failure.type
  - .events[].fireAt
  - .events[].instanceId
  - .events[].name
  - .events[].payload
  - .events[].payload.offloaded
  - .events[].payload.size
  - .events[].payload.text
  - .events[].payload.truncated
  - .events[].position
  - .events[].scheduledId
  - .events[].status
  - .events[].taskExecutionId
  - .events[].timerOrigin
  - .events[].type
  - .executionId
  - .total
  - answers 200
  - takes from
  - takes id
  - takes limit
  GET /perdure/v1/instance:
  - .completedAt
  - .createdAt
  - .customStatus
  - .executionId
  - .failure
  - .failure.message
  - .failure.stackTrace
  - .failure.type
  - .failureMessage
  - .id
  - .input
  - .input.offloaded
  - .input.size
  - .input.text
  - .input.truncated
  - .name
  - .output
  - .parentAppId
  - .parentId
  - .scheduledStartAt
  - .stallReason
  - .startedAt
  - .status
  - .updatedAt
  - .version
  - answers 200
  - takes id
  - takes payloadLimit
  GET /perdure/v1/instances:
  - .instances
  - .instances[].createdAt
  - .instances[].customStatus
  - .instances[].customStatus.offloaded
  - .instances[].customStatus.size
  - .instances[].customStatus.text
  - .instances[].customStatus.truncated
  - .instances[].failureMessage
  - .instances[].id
  - .instances[].name
  - .instances[].parentId
  - .instances[].stallReason
  - .instances[].status
  - .instances[].updatedAt
  - .next
  - answers 200
  - takes createdAfter
  - takes createdBefore
  - takes cursor
  - takes details
  - takes idPrefix
  - takes limit
  - takes name
  - takes parent
  - takes stallReason
  - takes status
  GET /perdure/v1/overview:
  - .appId
  - .fastPath
  - .limits
  - .limits[].configured
  - .limits[].effective
  - .limits[].inFlight
  - .limits[].kind
  - .limits[].name
  - .limits[].oldestWaitSeconds
  - .limits[].scope
  - .limits[].waiting
  - .namespace
  - .version
  - .workers
  - answers 200
  GET /perdure/v1/reminders:
  - .next
  - .reminders
  - .reminders[].dueAt
  - .reminders[].executionId
  - .reminders[].instanceId
  - .reminders[].name
  - .reminders[].periodSeconds
  - answers 200
  - takes id
  - takes limit
  GET /v1.0-alpha1/workflows/dapr/{id}:
  - .createdAt
  - .instanceID
  - .lastUpdatedAt
  - .properties
  - .properties.dapr.workflow.custom_status
  - .properties.dapr.workflow.input
  - .runtimeStatus
  - .workflowName
  - answers 200
  GET /v1.0-beta1/workflows/dapr/{id}:
  - .createdAt
  - .instanceID
  - .lastUpdatedAt
  - .properties
  - .properties.dapr.workflow.custom_status
  - .properties.dapr.workflow.input
  - .runtimeStatus
  - .workflowName
  - answers 200
  GET /v1.0/healthz:
  - answers 204
  GET /v1.0/healthz/outbound:
  - answers 204
  GET /v1.0/metadata:
  - .actorRuntime
  - .actorRuntime.hostReady
  - .actorRuntime.runtimeStatus
  - .components
  - .components[].name
  - .components[].type
  - .components[].version
  - .enabledFeatures
  - .extended
  - .extended.key
  - .id
  - .runtimeVersion
  - .scheduler
  - .scheduler.connectedAddresses
  - .workflows
  - .workflows.connectedWorkers
  - answers 200
  GET /v1.0/workflows/dapr/{id}:
  - .createdAt
  - .instanceID
  - .lastUpdatedAt
  - .properties
  - .properties.dapr.workflow.custom_status
  - .properties.dapr.workflow.input
  - .runtimeStatus
  - .workflowName
  - answers 200
  POST /perdure/v1/purge:
  - .purged
  - answers 200
  - takes createdAt
  - takes force
  - takes id
  - takes recursive
  - takes status
  POST /perdure/v1/raise-event:
  - answers 200
  - takes createdAt
  - takes id
  - takes input
  - takes name
  - takes status
  POST /perdure/v1/rerun:
  - .id
  - answers 200
  - takes eventId
  - takes id
  - takes input
  - takes newId
  POST /perdure/v1/resume:
  - answers 200
  - takes createdAt
  - takes id
  - takes reason
  - takes status
  POST /perdure/v1/start:
  - .id
  - answers 200
  - takes id
  - takes input
  - takes name
  - takes startAt
  POST /perdure/v1/suspend:
  - answers 200
  - takes createdAt
  - takes id
  - takes reason
  - takes status
  POST /perdure/v1/terminate:
  - answers 200
  - takes createdAt
  - takes id
  - takes output
  - takes recursive
  - takes status
  POST /v1.0-alpha1/workflows/dapr/{id}/pause:
  - answers 202
  POST /v1.0-alpha1/workflows/dapr/{id}/purge:
  - answers 202
  POST /v1.0-alpha1/workflows/dapr/{id}/raiseEvent/{event}:
  - answers 202
  POST /v1.0-alpha1/workflows/dapr/{id}/resume:
  - answers 202
  POST /v1.0-alpha1/workflows/dapr/{id}/terminate:
  - answers 202
  POST /v1.0-alpha1/workflows/dapr/{name}/start?instanceID={id}:
  - .instanceID
  - answers 202
  POST /v1.0-beta1/workflows/dapr/{id}/pause:
  - answers 202
  POST /v1.0-beta1/workflows/dapr/{id}/purge:
  - answers 202
  POST /v1.0-beta1/workflows/dapr/{id}/raiseEvent/{event}:
  - answers 202
  POST /v1.0-beta1/workflows/dapr/{id}/resume:
  - answers 202
  POST /v1.0-beta1/workflows/dapr/{id}/terminate:
  - answers 202
  POST /v1.0-beta1/workflows/dapr/{name}/start?instanceID={id}:
  - .instanceID
  - answers 202
  POST /v1.0/workflows/dapr/{id}/pause:
  - answers 202
  POST /v1.0/workflows/dapr/{id}/purge:
  - answers 202
  POST /v1.0/workflows/dapr/{id}/raiseEvent/{event}:
  - answers 202
  POST /v1.0/workflows/dapr/{id}/resume:
  - answers 202
  POST /v1.0/workflows/dapr/{id}/terminate:
  - answers 202
  POST /v1.0/workflows/dapr/{name}/start?instanceID={id}:
  - .instanceID
  - answers 202
  PUT /v1.0/metadata/{key}:
  - answers 204
  gRPC TaskHubSidecarService:
  - CompleteActivityTask
  - CompleteOrchestratorTask
  - CompleteWorkflowTask
  - GetInstance
  - GetInstanceHistory
  - GetWorkItems
  - Hello
  - ListInstanceIDs
  - PurgeInstances
  - RaiseEvent
  - RerunWorkflowFromEvent
  - ResumeInstance
  - StartInstance
  - SuspendInstance
  - TerminateInstance
  - WaitForInstanceCompletion
  - WaitForInstanceStart
  gRPC dapr.proto.runtime.v1.Dapr:
  - GetMetadata
  - GetWorkflowAlpha1
  - GetWorkflowBeta1
  - PauseWorkflowAlpha1
  - PauseWorkflowBeta1
  - PurgeWorkflowAlpha1
  - PurgeWorkflowBeta1
  - RaiseEventWorkflowAlpha1
  - RaiseEventWorkflowBeta1
  - ResumeWorkflowAlpha1
  - ResumeWorkflowBeta1
  - SetMetadata
  - StartWorkflowAlpha1
  - StartWorkflowBeta1
  - TerminateWorkflowAlpha1
  - TerminateWorkflowBeta1
  perdure sidecar ignores:
  - --actors-service
  - --allowed-origins
  - --app-channel-address
  - --app-health-check-path
  - --app-health-probe-interval
  - --app-health-probe-timeout
  - --app-health-threshold
  - --app-max-concurrency
  - --app-port
  - --app-protocol
  - --app-ssl
  - --control-plane-namespace
  - --control-plane-trust-domain
  - --dapr-http-read-buffer-size
  - --disable-builtin-k8s-secret-store
  - --enable-api-logging
  - --enable-app-health-check
  - --enable-mtls
  - --enable-profiling
  - --placement-host-address
  - --profile-port
  - --read-buffer-size
  - --reminders-service
  - --scheduler-job-streams
  - --sentry-address
  - --unix-domain-socket
  scheduler metric dapr_scheduler_concurrency_configured:
  - app_id
  - is a gauge
  - kind
  - name
  - namespace
  scheduler metric dapr_scheduler_concurrency_effective:
  - app_id
  - is a gauge
  - kind
  - name
  - namespace
  scheduler metric dapr_scheduler_concurrency_inflight:
  - app_id
  - is a gauge
  - kind
  - name
  - namespace
  scheduler metric dapr_scheduler_concurrency_oldest_wait_seconds:
  - app_id
  - is a gauge
  - kind
  - name
  - namespace
  scheduler metric dapr_scheduler_concurrency_pending:
  - app_id
  - is a gauge
  - kind
  - name
  - namespace
  scheduler metric dapr_scheduler_jobs_created_failed_total:
  - is a counter
  - type
  scheduler metric dapr_scheduler_jobs_created_total:
  - is a counter
  - type
  scheduler metric dapr_scheduler_jobs_deleted_total:
  - is a counter
  - type
  scheduler metric dapr_scheduler_jobs_failed_total:
  - is a counter
  - type
  scheduler metric dapr_scheduler_jobs_triggered_total:
  - is a counter
  - type
  scheduler metric dapr_scheduler_jobs_undelivered_total:
  - is a counter
  - type
  scheduler metric dapr_scheduler_placement_leader:
  - is a gauge
  scheduler metric dapr_scheduler_placement_table_changes_total:
  - is a counter
  scheduler metric dapr_scheduler_sidecar_errors_total:
  - is a counter
  scheduler metric dapr_scheduler_sidecars_connected:
  - is a gauge
  scheduler metric dapr_scheduler_trigger_latency:
  - is a histogram
  - le
  - type
  scheduler metric dapr_scheduler_workflow_backlog:
  - app_id
  - is a gauge
  - namespace
  - state
  scheduler metric perdure_scheduler_jobs:
  - is a gauge
  scheduler metric perdure_scheduler_partitions:
  - is a gauge
  scheduler metric process_cpu_seconds_total:
  - is a counter
  scheduler metric process_max_fds:
  - is a gauge
  scheduler metric process_open_fds:
  - is a gauge
  scheduler metric process_resident_memory_bytes:
  - is a gauge
  scheduler metric process_start_time_seconds:
  - is a gauge
  scheduler metric process_virtual_memory_bytes:
  - is a gauge
  sidecar metric dapr_runtime_workflow_activity_execution_count:
  - activity_name
  - app_id
  - is a counter
  - namespace
  - status
  sidecar metric dapr_runtime_workflow_activity_execution_latency:
  - activity_name
  - app_id
  - is a histogram
  - le
  - namespace
  - status
  sidecar metric dapr_runtime_workflow_activity_operation_count:
  - activity_name
  - app_id
  - is a counter
  - namespace
  - status
  sidecar metric dapr_runtime_workflow_activity_operation_latency:
  - activity_name
  - app_id
  - is a histogram
  - le
  - namespace
  - status
  sidecar metric dapr_runtime_workflow_activity_payload_size_ratio:
  - activity_name
  - app_id
  - is a histogram
  - le
  - namespace
  - workflow_name
  sidecar metric dapr_runtime_workflow_backlog:
  - app_id
  - is a gauge
  - namespace
  - state
  sidecar metric dapr_runtime_workflow_completion_route_count:
  - is a counter
  sidecar metric dapr_runtime_workflow_completions_fold_count:
  - app_id
  - is a counter
  - namespace
  - status
  sidecar metric dapr_runtime_workflow_completions_fold_wait_latency:
  - app_id
  - is a histogram
  - le
  - namespace
  sidecar metric dapr_runtime_workflow_continue_as_new_suggested_total:
  - app_id
  - is a counter
  - namespace
  - reason
  sidecar metric dapr_runtime_workflow_execution_count:
  - app_id
  - is a counter
  - namespace
  - status
  - workflow_name
  sidecar metric dapr_runtime_workflow_execution_latency:
  - app_id
  - is a histogram
  - le
  - namespace
  - status
  - workflow_name
  sidecar metric dapr_runtime_workflow_history_event_count:
  - app_id
  - is a histogram
  - le
  - namespace
  - workflow_name
  sidecar metric dapr_runtime_workflow_history_size_ratio:
  - app_id
  - is a histogram
  - le
  - namespace
  - workflow_name
  sidecar metric dapr_runtime_workflow_limit_configured:
  - app_id
  - is a gauge
  - kind
  - name
  - namespace
  sidecar metric dapr_runtime_workflow_limit_effective:
  - app_id
  - is a gauge
  - kind
  - name
  - namespace
  sidecar metric dapr_runtime_workflow_limit_in_flight:
  - app_id
  - is a gauge
  - kind
  - name
  - namespace
  sidecar metric dapr_runtime_workflow_limit_oldest_wait_seconds:
  - app_id
  - is a gauge
  - kind
  - name
  - namespace
  sidecar metric dapr_runtime_workflow_limit_permits:
  - app_id
  - is a gauge
  - kind
  - name
  - namespace
  sidecar metric dapr_runtime_workflow_limit_waiting:
  - app_id
  - is a gauge
  - kind
  - name
  - namespace
  sidecar metric dapr_runtime_workflow_local_activity_count:
  - app_id
  - is a counter
  - namespace
  - status
  sidecar metric dapr_runtime_workflow_local_activity_drive_latency:
  - app_id
  - is a histogram
  - le
  - namespace
  - status
  sidecar metric dapr_runtime_workflow_local_wake_count:
  - app_id
  - is a counter
  - namespace
  - status
  sidecar metric dapr_runtime_workflow_local_wake_drive_latency:
  - app_id
  - is a histogram
  - le
  - namespace
  - status
  sidecar metric dapr_runtime_workflow_lock_wait:
  - app_id
  - is a histogram
  - le
  - namespace
  - operation
  sidecar metric dapr_runtime_workflow_operation_count:
  - app_id
  - is a counter
  - namespace
  - operation
  - status
  sidecar metric dapr_runtime_workflow_operation_latency:
  - app_id
  - is a histogram
  - le
  - namespace
  - operation
  - status
  sidecar metric dapr_runtime_workflow_payload_offload_bytes:
  - app_id
  - component
  - direction
  - is a counter
  - namespace
  sidecar metric dapr_runtime_workflow_payload_offload_latency_seconds:
  - app_id
  - component
  - direction
  - is a histogram
  - le
  - namespace
  sidecar metric dapr_runtime_workflow_payload_offload_total:
  - app_id
  - component
  - direction
  - is a counter
  - namespace
  - result
  sidecar metric dapr_runtime_workflow_payload_size_ratio:
  - app_id
  - is a histogram
  - le
  - namespace
  - workflow_name
  sidecar metric dapr_runtime_workflow_payload_sweeper_deleted_total:
  - app_id
  - component
  - is a counter
  - namespace
  sidecar metric dapr_runtime_workflow_scheduling_latency:
  - app_id
  - is a histogram
  - le
  - namespace
  - workflow_name
  sidecar metric dapr_runtime_workflow_stalled_instances:
  - app_id
  - is a gauge
  - namespace
  - reason
  sidecar metric dapr_runtime_workflow_state_commit_count:
  - app_id
  - is a counter
  - namespace
  sidecar metric dapr_runtime_workflow_undelivered_messages:
  - app_id
  - is a gauge
  - namespace
  - target_app_id
  sidecar metric process_cpu_seconds_total:
  - is a counter
  sidecar metric process_max_fds:
  - is a gauge
  sidecar metric process_open_fds:
  - is a gauge
  sidecar metric process_resident_memory_bytes:
  - is a gauge
  sidecar metric process_start_time_seconds:
  - is a gauge
  sidecar metric process_virtual_memory_bytes:
  - is a gauge
commands:
  perdure:
  - --help
  - --version
  - -h
  perdure dashboard:
  - --address
  - --allow-host
  - --app-id
  - --dashboard-port
  - --dashboard-port defaults to 8080
  - --expose
  - --help
  - --kubernetes
  - --listen-address
  - --log-as-json
  - --namespace
  - --port
  - -a
  - -h
  - -k
  - -n
  - -p
  perdure operator:
  - --certificate-lifetime
  - --cluster-domain
  - --delivery-port
  - --delivery-port defaults to 6500
  - --healthz-port
  - --healthz-port defaults to 8080
  - --help
  - --kubeconfig
  - --listen-address
  - --log-as-json
  - --log-level
  - --metrics-port
  - --metrics-port defaults to 9090
  - --namespace-selector
  - --native-sidecar
  - --no-native-sidecar
  - --scheduler-host-address
  - --scheduler-replica-count
  - --scheduler-replica-count defaults to 1
  - --sidecar-image
  - --sidecar-image-pull-policy
  - --webhook-port
  - --webhook-port defaults to 9443
  - --work-dir
  - -h
  perdure reminders:
  - --help
  - -h
  perdure reminders list:
  - --address
  - --app-id
  - --help
  - --kubernetes
  - --limit
  - --namespace
  - --output
  - -a
  - -h
  - -k
  - -n
  - -o
  perdure reminders ls:
  - --address
  - --app-id
  - --help
  - --kubernetes
  - --limit
  - --namespace
  - --output
  - -a
  - -h
  - -k
  - -n
  - -o
  perdure run:
  - --dashboard
  - --dashboard-port
  - --help
  - -h
  perdure scheduler:
  - --etcd-ca
  - --etcd-cert
  - --etcd-endpoints
  - --etcd-key
  - --healthz-port
  - --healthz-port defaults to 8080
  - --help
  - --id
  - --insecure
  - --listen-address
  - --log-as-json
  - --log-level
  - --metrics-port
  - --metrics-port defaults to 9090
  - --port
  - --port defaults to 50006
  - --replica-count
  - --replica-count defaults to 1
  - --tls-ca
  - --tls-cert
  - --tls-key
  - -h
  perdure sidecar:
  - --app-id
  - --components-path
  - --config
  - --control-plane-address
  - --dapr-block-shutdown-duration
  - --dapr-graceful-shutdown-seconds
  - --dapr-graceful-shutdown-seconds defaults to 5
  - --dapr-grpc-port
  - --dapr-grpc-port defaults to 50001
  - --dapr-http-max-request-size
  - --dapr-http-max-request-size defaults to 4
  - --dapr-http-port
  - --dapr-http-port defaults to 3500
  - --dapr-internal-grpc-listen-address
  - --dapr-internal-grpc-port
  - --dapr-internal-grpc-port defaults to 0
  - --dapr-listen-addresses
  - --dapr-public-listen-address
  - --dapr-public-port
  - --data-dir
  - --enable-metrics
  - --help
  - --insecure
  - --log-as-json
  - --log-level
  - --max-body-size
  - --metrics-listen-address
  - --metrics-port
  - --metrics-port defaults to 9090
  - --mode
  - --no-enable-metrics
  - --no-log-as-json
  - --resources-path
  - --scheduler-host-address
  - --tls-ca
  - --tls-cert
  - --tls-key
  - -h
  perdure validate:
  - --help
  - -h
  perdure wf:
  - --help
  - -h
  perdure workflow:
  - --help
  - -h
  perdure workflow explain:
  - --address
  - --app-id
  - --help
  - --kubernetes
  - --namespace
  - --output
  - -a
  - -h
  - -k
  - -n
  - -o
  perdure workflow history:
  - --address
  - --app-id
  - --help
  - --kubernetes
  - --namespace
  - --output
  - -a
  - -h
  - -k
  - -n
  - -o
  perdure workflow list:
  - --address
  - --all-filter-status
  - --all-older-than
  - --app-id
  - --filter-id-prefix
  - --filter-max-age
  - --filter-min-age
  - --filter-name
  - --filter-parent
  - --filter-stall-reason
  - --filter-status
  - --help
  - --kubernetes
  - --limit
  - --namespace
  - --output
  - -a
  - -h
  - -k
  - -m
  - -n
  - -o
  - -s
  - -w
  perdure workflow ls:
  - --address
  - --all-filter-status
  - --all-older-than
  - --app-id
  - --filter-id-prefix
  - --filter-max-age
  - --filter-min-age
  - --filter-name
  - --filter-parent
  - --filter-stall-reason
  - --filter-status
  - --help
  - --kubernetes
  - --limit
  - --namespace
  - --output
  - -a
  - -h
  - -k
  - -m
  - -n
  - -o
  - -s
  - -w
  perdure workflow purge:
  - --address
  - --all
  - --all-filter-status
  - --all-older-than
  - --app-id
  - --dry-run
  - --filter-id-prefix
  - --filter-max-age
  - --filter-min-age
  - --filter-name
  - --filter-parent
  - --filter-stall-reason
  - --filter-status
  - --force
  - --help
  - --kubernetes
  - --namespace
  - --no-recursive
  - --recursive
  - -a
  - -h
  - -k
  - -m
  - -n
  - -s
  - -w
  perdure workflow raise-event:
  - --address
  - --app-id
  - --help
  - --input
  - --kubernetes
  - --namespace
  - -a
  - -h
  - -k
  - -n
  - -x
  perdure workflow rerun:
  - --address
  - --app-id
  - --event-id
  - --event-id defaults to 0
  - --help
  - --input
  - --kubernetes
  - --namespace
  - --new-instance-id
  - -a
  - -e
  - -h
  - -k
  - -n
  - -x
  perdure workflow resume:
  - --address
  - --app-id
  - --help
  - --kubernetes
  - --namespace
  - --reason
  - -a
  - -h
  - -k
  - -n
  - -r
  perdure workflow run:
  - --address
  - --app-id
  - --help
  - --input
  - --instance-id
  - --kubernetes
  - --namespace
  - --start-time
  - -a
  - -h
  - -i
  - -k
  - -n
  - -s
  - -x
  perdure workflow suspend:
  - --address
  - --app-id
  - --help
  - --kubernetes
  - --namespace
  - --reason
  - -a
  - -h
  - -k
  - -n
  - -r
  perdure workflow terminate:
  - --address
  - --all
  - --all-filter-status
  - --all-older-than
  - --app-id
  - --dry-run
  - --filter-id-prefix
  - --filter-max-age
  - --filter-min-age
  - --filter-name
  - --filter-parent
  - --filter-stall-reason
  - --filter-status
  - --help
  - --kubernetes
  - --namespace
  - --no-recursive
  - --output
  - --recursive
  - -a
  - -h
  - -k
  - -m
  - -n
  - -o
  - -s
  - -w
  perdure.workflow.SUGGESTION_EVENT:
  - '''perdure.continue-as-new-suggested'''
  perdure.workflow.continue_as_new_suggested:
  - parameter 1 is ctx
operator:
  annotation dapr.io/api-token-secret:
  - changes the pod
  annotation dapr.io/app-id:
  - changes the pod
  annotation dapr.io/app-port: []
  annotation dapr.io/app-protocol:
  - changes the pod
  annotation dapr.io/block-shutdown-duration:
  - changes the pod
  annotation dapr.io/config:
  - changes the pod
  annotation dapr.io/enable-metrics:
  - changes the pod
  annotation dapr.io/enable-native-sidecar:
  - changes the pod
  annotation dapr.io/enabled:
  - changes the pod
  annotation dapr.io/env:
  - changes the pod
  annotation dapr.io/env-from-secret:
  - changes the pod
  annotation dapr.io/graceful-shutdown-seconds:
  - changes the pod
  annotation dapr.io/grpc-port:
  - changes the pod
  annotation dapr.io/http-max-request-size:
  - changes the pod
  annotation dapr.io/http-port:
  - changes the pod
  annotation dapr.io/internal-grpc-port:
  - changes the pod
  annotation dapr.io/log-as-json:
  - changes the pod
  annotation dapr.io/log-level:
  - changes the pod
  annotation dapr.io/max-body-size:
  - changes the pod
  annotation dapr.io/metrics-port:
  - changes the pod
  annotation dapr.io/public-port:
  - changes the pod
  annotation dapr.io/sidecar-cpu-limit:
  - changes the pod
  annotation dapr.io/sidecar-cpu-request:
  - changes the pod
  annotation dapr.io/sidecar-image:
  - changes the pod
  annotation dapr.io/sidecar-listen-addresses:
  - changes the pod
  annotation dapr.io/sidecar-liveness-probe-delay-seconds:
  - changes the pod
  annotation dapr.io/sidecar-liveness-probe-period-seconds:
  - changes the pod
  annotation dapr.io/sidecar-liveness-probe-threshold:
  - changes the pod
  annotation dapr.io/sidecar-liveness-probe-timeout-seconds:
  - changes the pod
  annotation dapr.io/sidecar-memory-limit:
  - changes the pod
  annotation dapr.io/sidecar-memory-request:
  - changes the pod
  annotation dapr.io/sidecar-readiness-probe-delay-seconds:
  - changes the pod
  annotation dapr.io/sidecar-readiness-probe-period-seconds:
  - changes the pod
  annotation dapr.io/sidecar-readiness-probe-threshold:
  - changes the pod
  annotation dapr.io/sidecar-readiness-probe-timeout-seconds:
  - changes the pod
  annotation dapr.io/sidecar-seccomp-profile-type:
  - changes the pod
  annotation dapr.io/volume-mounts:
  - changes the pod
  annotation dapr.io/volume-mounts-rw:
  - changes the pod
  operator metric perdure_operator_configuration_condition:
  - condition
  - configuration_name
  - configuration_namespace
  - is a gauge
  operator metric perdure_operator_read_failures_total:
  - is a counter
  operator metric perdure_operator_sidecars:
  - is a gauge
  operator metric perdure_operator_status_writes_total:
  - is a counter
  - result
  operator metric process_cpu_seconds_total:
  - is a counter
  operator metric process_max_fds:
  - is a gauge
  operator metric process_open_fds:
  - is a gauge
  operator metric process_resident_memory_bytes:
  - is a gauge
  operator metric process_start_time_seconds:
  - is a gauge
  operator metric process_virtual_memory_bytes:
  - is a gauge
schemas:
  Component dapr.io/v1alpha1:
  - apiVersion
  - auth
  - kind
  - metadata
  - scopes
  - spec
  Component dapr.io/v1alpha1 .auth:
  - secretStore
  Component dapr.io/v1alpha1 .spec:
  - ignoreErrors
  - initTimeout
  - metadata
  - type
  - version
  Component dapr.io/v1alpha1 .spec.metadata[]:
  - description
  - envRef
  - name
  - secretKeyRef
  - value
  Component dapr.io/v1alpha1 .spec.metadata[].secretKeyRef:
  - key
  - name
  Configuration dapr.io/v1alpha1:
  - apiVersion
  - kind
  - metadata
  - spec
  - status
  Configuration dapr.io/v1alpha1 .spec:
  - accessControl
  - api
  - appHttpPipeline
  - components
  - features
  - httpPipeline
  - logging
  - metric
  - metrics
  - mtls
  - nameResolution
  - secrets
  - tracing
  - wasm
  - workflow
  Configuration dapr.io/v1alpha1 .spec.api:
  - allowed
  - denied
  Configuration dapr.io/v1alpha1 .spec.api.allowed[]:
  - name
  - protocol
  - version
  Configuration dapr.io/v1alpha1 .spec.api.denied[]:
  - name
  - protocol
  - version
  Configuration dapr.io/v1alpha1 .spec.components:
  - deny
  Configuration dapr.io/v1alpha1 .spec.features[]:
  - enabled
  - name
  Configuration dapr.io/v1alpha1 .spec.features[].enabled:
  - may be "false"
  - may be "true"
  - may be false
  - may be true
  Configuration dapr.io/v1alpha1 .spec.httpPipeline:
  - handlers
  Configuration dapr.io/v1alpha1 .spec.httpPipeline.handlers[]:
  - name
  - selector
  - type
  - version
  Configuration dapr.io/v1alpha1 .spec.metric:
  - enabled
  - http
  - latencyDistributionBuckets
  - recordErrorCodes
  - rules
  - workflow
  Configuration dapr.io/v1alpha1 .spec.metric.enabled:
  - may be "false"
  - may be "true"
  - may be false
  - may be true
  Configuration dapr.io/v1alpha1 .spec.metric.rules[]:
  - labels
  - name
  Configuration dapr.io/v1alpha1 .spec.metric.rules[].labels[]:
  - name
  - regex
  Configuration dapr.io/v1alpha1 .spec.metric.workflow:
  - latencyDistributionBuckets
  - latencyDistributionUnits
  Configuration dapr.io/v1alpha1 .spec.metrics:
  - enabled
  - http
  - latencyDistributionBuckets
  - recordErrorCodes
  - rules
  - workflow
  Configuration dapr.io/v1alpha1 .spec.metrics.enabled:
  - may be "false"
  - may be "true"
  - may be false
  - may be true
  Configuration dapr.io/v1alpha1 .spec.metrics.rules[]:
  - labels
  - name
  Configuration dapr.io/v1alpha1 .spec.metrics.rules[].labels[]:
  - name
  - regex
  Configuration dapr.io/v1alpha1 .spec.metrics.workflow:
  - latencyDistributionBuckets
  - latencyDistributionUnits
  Configuration dapr.io/v1alpha1 .spec.mtls:
  - allowedClockSkew
  - controlPlaneTrustDomain
  - enabled
  - sentryAddress
  - tokenValidators
  - workloadCertTTL
  Configuration dapr.io/v1alpha1 .spec.mtls.enabled:
  - may be "false"
  - may be "true"
  - may be false
  - may be true
  Configuration dapr.io/v1alpha1 .spec.secrets:
  - scopes
  Configuration dapr.io/v1alpha1 .spec.secrets.scopes[]:
  - allowedSecrets
  - defaultAccess
  - deniedSecrets
  - storeName
  Configuration dapr.io/v1alpha1 .spec.tracing:
  - otel
  - samplingRate
  - stdout
  - zipkin
  Configuration dapr.io/v1alpha1 .spec.tracing.otel:
  - endpointAddress
  - headers
  - isSecure
  - protocol
  - timeout
  Configuration dapr.io/v1alpha1 .spec.tracing.otel.headers[]:
  - envRef
  - name
  - secretKeyRef
  - value
  Configuration dapr.io/v1alpha1 .spec.tracing.otel.headers[].secretKeyRef:
  - key
  - name
  Configuration dapr.io/v1alpha1 .spec.tracing.otel.isSecure:
  - may be "false"
  - may be "true"
  - may be false
  - may be true
  Configuration dapr.io/v1alpha1 .spec.tracing.stdout:
  - may be "false"
  - may be "true"
  - may be false
  - may be true
  Configuration dapr.io/v1alpha1 .spec.tracing.zipkin:
  - endpointAddress
  Configuration dapr.io/v1alpha1 .spec.workflow:
  - activityConcurrencyLimits
  - activityDispatchMode
  - globalMaxConcurrentActivityInvocations
  - globalMaxConcurrentWorkflowInvocations
  - historySize
  - maxConcurrentActivityInvocations
  - maxConcurrentWorkflowInvocations
  - payloadOffload
  - stateRetentionPolicy
  - workflowConcurrencyLimits
  Configuration dapr.io/v1alpha1 .spec.workflow.activityConcurrencyLimits[]:
  - dispatchMode
  - maxConcurrent
  - name
  Configuration dapr.io/v1alpha1 .spec.workflow.historySize:
  - suggestRatio
  - warnRatio
  Configuration dapr.io/v1alpha1 .spec.workflow.payloadOffload:
  - acknowledgeUnencrypted
  - component
  - crypto
  - keyPrefix
  - maxDispatchSize
  - sweeper
  - threshold
  Configuration dapr.io/v1alpha1 .spec.workflow.payloadOffload.acknowledgeUnencrypted:
  - may be "false"
  - may be "true"
  - may be false
  - may be true
  Configuration dapr.io/v1alpha1 .spec.workflow.payloadOffload.crypto:
  - component
  - keyName
  Configuration dapr.io/v1alpha1 .spec.workflow.payloadOffload.sweeper:
  - enabled
  - gracePeriod
  - interval
  Configuration dapr.io/v1alpha1 .spec.workflow.payloadOffload.sweeper.enabled:
  - may be "false"
  - may be "true"
  - may be false
  - may be true
  Configuration dapr.io/v1alpha1 .spec.workflow.stateRetentionPolicy:
  - anyTerminal
  - completed
  - failed
  - stalled
  - terminated
  Configuration dapr.io/v1alpha1 .spec.workflow.workflowConcurrencyLimits[]:
  - dispatchMode
  - maxConcurrent
  - name
  Configuration dapr.io/v1alpha1 .status:
  - conditions
  - fastPath
  - lastGood
  - limits
  - observedGeneration
  - operators
  - problems
  - reportedBy
  - retention
  - sidecars
  - summary
  - unresolvedReferences
  - warnings
  Configuration dapr.io/v1alpha1 .status.conditions[]:
  - lastTransitionTime
  - message
  - observedGeneration
  - reason
  - status
  - type
  Configuration dapr.io/v1alpha1 .status.fastPath:
  - message
  - reason
  - state
  Configuration dapr.io/v1alpha1 .status.limits[]:
  - configured
  - effective
  - kind
  - name
  - scope
  - share
  - shares
  Configuration dapr.io/v1alpha1 .status.sidecars:
  - needRestart
  - podsToRestart
  - running
  Configuration dapr.io/v1alpha1 .status.summary:
  - limits
  - retention
  chart values:
  - clusterDomain
  - crds
  - etcd
  - global
  - image
  - imagePullSecrets
  - log
  - monitoring
  - namespaceSelector
  - nodeSelector
  - operator
  - priorityClassName
  - scheduler
  - tolerations
  chart values .crds:
  - install
  chart values .etcd:
  - external
  - image
  - resources
  - storage
  chart values .etcd.external:
  - endpoints
  - tlsSecret
  chart values .etcd.image:
  - pullPolicy
  - repository
  - tag
  chart values .etcd.image.pullPolicy:
  - may be "Always"
  - may be "IfNotPresent"
  - may be "Never"
  chart values .etcd.resources:
  - limits
  - requests
  chart values .etcd.storage:
  - className
  - size
  chart values .image:
  - pullPolicy
  - repository
  - tag
  chart values .image.pullPolicy:
  - may be "Always"
  - may be "IfNotPresent"
  - may be "Never"
  chart values .imagePullSecrets[]:
  - name
  chart values .log:
  - json
  - level
  chart values .log.level:
  - may be "debug"
  - may be "error"
  - may be "fatal"
  - may be "info"
  - may be "warn"
  chart values .monitoring:
  - grafanaDashboard
  - labels
  - podMonitor
  - prometheusRule
  chart values .namespaceSelector:
  - matchExpressions
  - matchLabels
  chart values .namespaceSelector.matchExpressions[]:
  - key
  - operator
  - values
  chart values .namespaceSelector.matchExpressions[].operator:
  - may be "DoesNotExist"
  - may be "Exists"
  - may be "In"
  - may be "NotIn"
  chart values .operator:
  - certificateLifetime
  - nativeSidecar
  - replicas
  - resources
  chart values .operator.resources:
  - limits
  - requests
  chart values .scheduler:
  - resources
  chart values .scheduler.resources:
  - limits
  - requests
