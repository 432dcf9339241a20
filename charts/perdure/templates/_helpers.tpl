{{/*
Names have no release prefix: a cluster has one release, and the operator knows these names.
*/}}

{{/* Takes a component's name. Holds no version, so that an upgrade restarts only what changed. */}}
{{- define "perdure.selectorLabels" -}}
app.kubernetes.io/name: perdure
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "perdure.labels" -}}
{{- $root := first . -}}
{{ include "perdure.selectorLabels" (last .) }}
app.kubernetes.io/instance: {{ $root.Release.Name | quote }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* The metadata of a component's object in the release's namespace. Takes (list $ COMPONENT). */}}
{{- define "perdure.metadata" -}}
name: perdure-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "perdure.labels" . | nindent 2 }}
{{- end }}

{{- define "perdure.image" -}}
{{- $help := "image.repository is required, because no Perdure image is published. Build one with `docker build -t REGISTRY/perdure:TAG .`, push it, and add `--set image.repository=REGISTRY/perdure --set-string image.tag=TAG`." -}}
{{- $repository := required $help .Values.image.repository -}}
{{- if regexMatch "[:@][^/]*$" $repository -}}
{{- fail "image.repository ends in a tag or digest. Move that part to image.tag, as TAG or TAG@sha256:DIGEST." -}}
{{- end -}}
{{ $repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* The domain of a component's headless Service. Takes (list $ COMPONENT). */}}
{{- define "perdure.domain" -}}
perdure-{{ last . }}.{{ (first .).Release.Namespace }}.svc.{{ (first .).Values.clusterDomain }}
{{- end }}

{{/* namespaceSelector as kubectl's --selector would take it. */}}
{{- define "perdure.namespaceSelector" -}}
{{- $terms := list -}}
{{- range $key, $value := .matchLabels -}}
  {{- $terms = append $terms (printf "%s=%s" $key $value) -}}
{{- end -}}
{{- range .matchExpressions -}}
  {{- if ne (has .operator (list "In" "NotIn")) (not (empty .values)) -}}
    {{- fail "In namespaceSelector.matchExpressions, In and NotIn need values, and Exists and DoesNotExist take none." -}}
  {{- else if .values -}}
    {{- $terms = append $terms (printf "%s %s (%s)" .key (lower .operator) (join "," .values)) -}}
  {{- else -}}
    {{- $terms = append $terms (printf "%s%s" (ternary "" "!" (eq .operator "Exists")) .key) -}}
  {{- end -}}
{{- end -}}
{{ join "," $terms }}
{{- end }}

{{- define "perdure.logArgs" -}}
- --log-level={{ .Values.log.level }}
{{- if .Values.log.json }}
- --log-as-json
{{- end }}
{{- end }}

{{/* What the specs of all the pods share. Takes (list $ COMPONENT). */}}
{{- define "perdure.podSpec" -}}
{{- $values := (first .).Values -}}
enableServiceLinks: false
{{- $security := dict "runAsNonRoot" true "runAsUser" 65532 "runAsGroup" 65532 "fsGroup" 65532 "fsGroupChangePolicy" "OnRootMismatch" "seccompProfile" (dict "type" "RuntimeDefault") }}
securityContext: {{ include "perdure.overlaid" (list $security $values.podSecurityContext) }}
# Only preferences, so that a cluster of one node works.
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
      - weight: 100
        podAffinityTerm:
          topologyKey: {{ . }}
          labelSelector:
            matchLabels:
              {{- include "perdure.selectorLabels" (last $) | nindent 14 }}
      {{- end }}
{{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
{{- with get $values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "perdure.containerSecurity" -}}
{{- $security := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) -}}
{{ include "perdure.overlaid" (list $security .Values.securityContext) }}
{{- end }}

{{/* Takes (list DEFAULTS GIVEN). A given key replaces the default, and a null removes it. */}}
{{- define "perdure.overlaid" -}}
{{- $result := first . -}}
{{- range $key, $value := last . -}}
{{- $_ := set $result $key $value -}}
{{- if kindIs "invalid" $value }}{{ $_ = unset $result $key }}{{ end -}}
{{- end -}}
{{ toJson $result }}
{{- end }}

{{/* The metadata of a component's pods. Takes (list $ COMPONENT). */}}
{{- define "perdure.podMetadata" -}}
{{- $values := (first .).Values -}}
labels: {{ merge (include "perdure.selectorLabels" (last .) | fromYaml) ($values.podLabels | default dict) | toJson }}
{{- with $values.podAnnotations }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "perdure.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "perdure.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "perdure.selectorLabels" (last .) | nindent 6 }}
{{- end }}

{{/* As perdure.metadata, with monitoring.labels. */}}
{{- define "perdure.monitoringMetadata" -}}
{{- $extra := dict "labels" ((first .).Values.monitoring.labels | default dict) -}}
{{ mergeOverwrite (include "perdure.metadata" . | fromYaml) $extra | toYaml }}
{{- end }}
