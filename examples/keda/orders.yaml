# Scales the app of examples/kubernetes between 0 and 10 replicas. Change serverAddress, and for
# another app also the Deployment's name and the query's namespace and app_id.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: orders
spec:
  scaleTargetRef:
    name: orders
  minReplicaCount: 0
  maxReplicaCount: 10
  pollingInterval: 15
  # Keep this above two minutes. A workflow that has begun to wait keeps a repeating reminder for
  # about a minute, and that would bring the app straight back.
  cooldownPeriod: 300
  # While the backlog is unknown, run one replica.
  fallback:
    failureThreshold: 4
    replicas: 1
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        # Turns and activities for each replica.
        threshold: "20"
        activationThreshold: "0"
        # An empty result is an error, and not an idle app.
        ignoreNullValues: "false"
        query: |
          sum(
            dapr_scheduler_workflow_backlog{namespace="default", app_id="orders", state!="limited"}
            # More replicas do not help with work that a limit holds back, but it needs one.
            or sgn(dapr_scheduler_workflow_backlog{namespace="default", app_id="orders", state="limited"})
            # So does work that begins and ends between two scrapes.
            or sgn(sum(increase(dapr_runtime_workflow_state_commit_count{namespace="default", app_id="orders"}[2m])))
          ) > 0
          # Zero is believed only if every partition and the leader have been heard from.
          or (
            vector(0)
            and sum(perdure_scheduler_partitions) == 32
            and sum(dapr_scheduler_placement_leader and perdure_scheduler_partitions) == 1
          )
    # One replica for a few minutes each hour, in case etcd has lost the app's reminders.
    - type: cron
      metadata:
        timezone: Etc/UTC
        start: 0 * * * *
        end: 2 * * * *
        desiredReplicas: "1"
