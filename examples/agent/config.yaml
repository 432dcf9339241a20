apiVersion: dapr.io/v1alpha1
kind: Configuration
metadata:
  name: agent
spec:
  features:
    - name: WorkflowsFastPath
      enabled: true
  workflow:
    activityPolicies:
      - name: ask_model
        rateLimit: {count: 10, per: 1s}   # for all agents together, on every replica
        timeout: 2m
    workflowPolicies:
      - name: research
        timeout: 1440h                    # no agent goes on for more than 60 days
