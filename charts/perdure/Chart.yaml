apiVersion: v2
name: perdure
description: A durable workflow runtime for unmodified Dapr Workflow SDKs
type: application
version: 0.2.0
appVersion: 0.2.0
# For the webhook's matchConditions and the preStop sleep.
kubeVersion: ">=1.30.0-0"
