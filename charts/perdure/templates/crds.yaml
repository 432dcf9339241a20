{{- /* Templates, since Helm never upgrades what is in crds/. Deleting a CRD deletes its objects. */}}
{{- if and .Values.crds.install (not .Values.besideDapr) }}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- /* Helm would refuse to take over a CRD for policies that Dapr left behind. That one has no status. */}}
{{- if eq $crd.spec.names.kind "WorkflowAccessPolicy" }}
{{- with lookup $crd.apiVersion $crd.kind "" $crd.metadata.name }}
{{- if not (hasKey (dig "subresources" dict (first .spec.versions)) "status") }}
{{- $crd = dict }}
{{- end }}
{{- end }}
{{- end }}
{{- if $crd }}
{{- $keep := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Prune=false,Delete=false" "kustomize.toolkit.fluxcd.io/prune" "disabled" }}
{{- $kept := dict "metadata" (dict "annotations" $keep) }}
---
{{ merge $crd $kept | toYaml }}
{{- end }}
{{- end }}
{{- end }}
