# This broker reaches only the app that publishes. For subscribers in other apps, use pubsub.redis.
apiVersion: dapr.io/v1alpha1
kind: Component
metadata:
  name: pubsub
spec:
  type: pubsub.in-memory
  version: v1
  metadata: []
scopes: [orders]
