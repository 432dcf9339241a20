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
    - port: metrics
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
  podMetricsEndpoints:
    - port: dapr-metrics
{{- end }}
