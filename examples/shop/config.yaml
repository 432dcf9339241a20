apiVersion: dapr.io/v1alpha1
kind: Configuration
metadata:
  name: shop
spec:
  # The daprds find each other through a file, which unlike mDNS works on any network.
  nameResolution:
    component: sqlite
    version: v1
    configuration:
      connectionString: names.db
