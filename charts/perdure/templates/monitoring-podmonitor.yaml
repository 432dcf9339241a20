{{- if .Values.monitoring.podMonitor -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "perdure.monitoringMetadata" (list $ "control-plane") | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: perdure
  podMetricsEndpoints:
    # The scheduler's `namespace` label is that of an app, and not of its own pod.
    - {port: metrics, honorLabels: true}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "perdure.monitoringMetadata" (list $ "sidecars") | nindent 2 }}
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels:
      dapr.io/sidecar-injected: "true"
      dapr.io/metrics-enabled: "true"
    # Dapr gives its own pods the same labels.
    matchExpressions:
      {{- if .Values.besideDapr }}
      - {key: perdure.io/sidecar, operator: In, values: [alone]}
      {{- else }}
      - {key: perdure.io/sidecar, operator: NotIn, values: [beside-daprd]}
      {{- end }}
  podMetricsEndpoints:
    - port: dapr-metrics
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "perdure.monitoringMetadata" (list $ "sidecars-beside-daprd") | nindent 2 }}
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels:
      perdure.io/sidecar: beside-daprd
  podMetricsEndpoints:
    - port: perdure-metrics
{{- end }}
