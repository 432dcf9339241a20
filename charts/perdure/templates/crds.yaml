{{- /* Templates, since Helm never upgrades what is in crds/. Deleting a CRD deletes its objects. */}}
{{- if and .Values.crds.install (not .Values.besideDapr) }}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
{{- $keep := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Prune=false,Delete=false" "kustomize.toolkit.fluxcd.io/prune" "disabled" }}
{{- $kept := dict "metadata" (dict "annotations" $keep) }}
---
{{ merge ($.Files.Get $path | fromYaml) $kept | toYaml }}
{{- end }}
{{- end }}
