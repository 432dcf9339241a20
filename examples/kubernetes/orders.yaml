apiVersion: dapr.io/v1alpha1
kind: Component
metadata:
  name: statestore
spec:
  type: state.postgresql
  version: v2
  metadata:
    - name: connectionString
      secretKeyRef:
        name: postgres
        key: connectionString
    - name: actorStateStore
      value: "true"
---
apiVersion: dapr.io/v1alpha1
kind: Configuration
metadata:
  name: orders
spec:
  features:
    - name: WorkflowsFastPath
      enabled: true
  workflow:
    stateRetentionPolicy:
      anyTerminal: 24h
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders
spec:
  replicas: 2
  selector:
    matchLabels:
      app: orders
  template:
    metadata:
      labels:
        app: orders
      annotations:
        dapr.io/enabled: "true"
        dapr.io/app-id: orders
        dapr.io/config: orders
        dapr.io/sidecar-cpu-request: 50m
        kubectl.kubernetes.io/default-container: app
    spec:
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: app
          image: orders:dev
          resources:
            requests:
              cpu: 25m
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
