apiVersion: dapr.io/v1alpha1
kind: Configuration
metadata:
  name: orders
spec:
  features:
    - name: WorkflowsFastPath
      enabled: true
