{{/* Takes (list $ COMPONENT). With --reuse-values, an earlier release's values have no such key. */}}
{{- define "perdure.replicas" -}}
{{ (get (first .).Values (last .)).replicas | default 3 | int }}
{{- end }}

{{/* HOST:PORT of a StatefulSet's pods, with commas between. Takes (list $ COMPONENT PORT COUNT). */}}
{{- define "perdure.addresses" -}}
{{- range until (last . | int) }}
{{- if . }},{{ end }}perdure-{{ index $ 1 }}-{{ . }}.{{ include "perdure.domain" (slice $ 0 2) }}:{{ index $ 2 }}
{{- end }}
{{- end }}

{{/* The schedulers that a new sidecar is told of. */}}
{{- define "perdure.schedulerAddresses" -}}
{{- $count := max (include "perdure.replicas" (list $ "scheduler")) (.Values.scheduler.plannedReplicas | default 0) -}}
{{ include "perdure.addresses" (list $ "scheduler" 50006 $count) }}
{{- end }}

{{/*
A sidecar knows only the schedulers that its pod was given. It would miss a further one's reminders,
and lose its lease if that one led. Pods outlive a release, so they are checked at an install too.
*/}}
{{- define "perdure.checkSchedulerReplicas" -}}
{{- $wanted := include "perdure.replicas" (list $ "scheduler") | int -}}
{{- $live := lookup "apps/v1" "StatefulSet" .Release.Namespace "perdure-scheduler" -}}
{{- if gt $wanted (dig "spec" "replicas" 0 $live | int) -}}
  {{- $first := printf "--scheduler-host-address=perdure-scheduler-0.perdure-scheduler.%s." .Release.Namespace -}}
  {{- $last := printf "perdure-scheduler-%d." (sub $wanted 1) -}}
  {{- $unaware := list -}}
  {{- range $pod := (lookup "v1" "Pod" "" "").items -}}
    {{- if not (has $pod.status.phase (list "Succeeded" "Failed")) -}}
      {{- range concat $pod.spec.containers ($pod.spec.initContainers | default list) -}}
        {{- range .args -}}
          {{- if and (hasPrefix $first .) (not (contains $last .)) -}}
            {{- $unaware = append $unaware (printf "%s/%s" $pod.metadata.namespace $pod.metadata.name) -}}
          {{- end -}}
        {{- end -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
  {{- with $unaware -}}
    {{- fail (printf "scheduler.replicas cannot rise to %d yet, because %d pods know of fewer schedulers, such as %s. First keep it as it was and set scheduler.plannedReplicas=%d. Then restart every pod that has a sidecar, and raise scheduler.replicas." $wanted (len .) (slice . 0 (min 5 (len .)) | join ", ") $wanted) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* Each member's volume remembers who the members are. */}}
{{- define "perdure.checkEtcdReplicas" -}}
{{- $wanted := include "perdure.replicas" (list $ "etcd") -}}
{{- $claims := dig "spec" "volumeClaimTemplates" list (lookup "apps/v1" "StatefulSet" .Release.Namespace "perdure-etcd") -}}
{{- range (lookup "v1" "PersistentVolumeClaim" .Release.Namespace "").items -}}
  {{- if hasPrefix "data-perdure-etcd-" .metadata.name -}}
    {{- $claims = append $claims . -}}
  {{- end -}}
{{- end -}}
{{- range $claims -}}
  {{- $members := dig "metadata" "annotations" "perdure.io/etcd-members" "3" . -}}
  {{- if ne $members $wanted -}}
    {{- fail (printf "etcd.replicas is %s, but etcd was set up with %s and cannot be resized. Set it back, or start etcd afresh, which loses no workflow: run `kubectl -n %s delete statefulset,pvc -l app.kubernetes.io/name=perdure,app.kubernetes.io/component=etcd`, and then this command again." $wanted $members $.Release.Namespace) -}}
  {{- end -}}
{{- end -}}
{{- end }}
