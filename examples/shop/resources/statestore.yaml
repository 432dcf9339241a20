# Perdure keeps the workflows in this file, and daprd keeps the apps' own state in it.
apiVersion: dapr.io/v1alpha1
kind: Component
metadata:
  name: statestore
spec:
  type: state.sqlite
  version: v1
  metadata:
    - name: connectionString
      value: shop.db
    - name: actorStateStore
      value: "true"
