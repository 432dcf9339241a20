apiVersion: dapr.io/v1alpha1
kind: Configuration
metadata:
  name: payments
spec:
  workflow:
    activityConcurrencyLimits:
      - name: charge
        maxConcurrent: 3
