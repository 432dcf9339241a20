{{- /* Templates, since Helm never upgrades what is in crds/. Deleting a CRD deletes its objects. */}}
{{- if .Values.crds.install }}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
{{- $kept := dict "metadata" (dict "annotations" (dict "helm.sh/resource-policy" "keep")) }}
---
{{ merge ($.Files.Get $path | fromYaml) $kept | toYaml }}
{{- end }}
{{- end }}
