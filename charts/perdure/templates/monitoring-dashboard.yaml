{{- if .Values.monitoring.grafanaDashboard -}}
{{- $metadata := include "perdure.monitoringMetadata" (list $ "dashboard") | fromYaml -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- merge $metadata (dict "labels" (dict "grafana_dashboard" "1")) | toYaml | nindent 2 }}
data:
  perdure-workflows.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
