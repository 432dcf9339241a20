{{- $installed := lookup "admissionregistration.k8s.io/v1" "MutatingWebhookConfiguration" "" "perdure-sidecar-injector" -}}
{{- if and .Release.IsInstall (not .Values.besideDapr) (not .Values.namespaceSelector) }}
{{- range (lookup "admissionregistration.k8s.io/v1" "MutatingWebhookConfiguration" "" "dapr-sidecar-injector").webhooks }}
{{- if not (or .namespaceSelector .objectSelector) }}
{{- fail "Dapr's injector serves every pod in this cluster, and Perdure would claim the same pods. Add `--set besideDapr=true`, so that it touches only those annotated perdure.io/enabled." }}
{{- end }}
{{- end }}
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: perdure-sidecar-injector
  labels:
    {{- include "perdure.labels" (list $ "operator") | nindent 4 }}
webhooks:
  - name: sidecar-injector.perdure.io
    admissionReviewVersions: [v1]
    sideEffects: None
    # If Dapr's injector comes after this one, daprd is only there on the second call.
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 10
    # A pod that asks for a sidecar never runs without one, and no other pod is sent here.
    failurePolicy: Fail
    matchConditions:
      - name: asks-for-a-sidecar
        # A perdure.io/enabled that is misspelt is sent too, so that it is refused.
        expression: >-
          has(object.metadata.annotations) && (
          'perdure.io/enabled' in object.metadata.annotations
          && object.metadata.annotations['perdure.io/enabled'].trim() != ''
          ? !(object.metadata.annotations['perdure.io/enabled'].trim().lowerAscii()
          in ['false', 'f', 'no', 'n', 'off', '0'])
          {{- if .Values.besideDapr }}
          : false)
          {{- else }}
          : 'dapr.io/enabled' in object.metadata.annotations
          && object.metadata.annotations['dapr.io/enabled'].trim().lowerAscii()
          in ['true', 't', 'yes', 'y', 'on', '1'])
          {{- end }}
    {{- with .Values.namespaceSelector }}
    namespaceSelector: {{ toJson . }}
    {{- end }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    clientConfig:
      service: {name: perdure-operator, namespace: {{ .Release.Namespace | quote }}, port: 443, path: /mutate}
      {{- /* The operator writes this. Carrying it over leaves no gap in an upgrade. */}}
      {{- with $installed.webhooks }}
      {{- with (first .).clientConfig.caBundle }}
      caBundle: {{ . }}
      {{- end }}
      {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: perdure-validator
  labels:
    {{- include "perdure.labels" (list $ "operator") | nindent 4 }}
webhooks:
  - name: validator.perdure.io
    admissionReviewVersions: [v1]
    sideEffects: None
    timeoutSeconds: 5
    # Applying works while the operator is down. The status then reports what was let through.
    failurePolicy: Ignore
    {{- with .Values.namespaceSelector }}
    namespaceSelector: {{ toJson . }}
    {{- end }}
    rules:
      - {apiGroups: [dapr.io], apiVersions: [v1alpha1], resources: [configurations, workflowaccesspolicies], operations: [CREATE, UPDATE], scope: Namespaced}
    clientConfig:
      service: {name: perdure-operator, namespace: {{ .Release.Namespace | quote }}, port: 443, path: /validate}
      {{- with $installed.webhooks }}
      {{- with (first .).clientConfig.caBundle }}
      caBundle: {{ . }}
      {{- end }}
      {{- end }}
