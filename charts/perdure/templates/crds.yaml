{{- /* Templates, since Helm never upgrades what is in crds/. Deleting a CRD deletes its objects. */}}
{{- if and .Values.crds.install (not .Values.besideDapr) }}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
{{- $kept := dict "metadata" (dict "annotations" (dict "helm.sh/resource-policy" "keep")) }}
---
{{ merge ($.Files.Get $path | fromYaml) $kept | toYaml }}
{{- end }}
{{- end }}
