{{- $installed := lookup "admissionregistration.k8s.io/v1" "MutatingWebhookConfiguration" "" "perdure-sidecar-injector" -}}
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
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 10
    # A pod that asks for a sidecar never runs without one, and no other pod is sent here.
    failurePolicy: Fail
    matchConditions:
      - name: asks-for-a-sidecar
        expression: >-
          has(object.metadata.annotations) && 'dapr.io/enabled' in object.metadata.annotations
          && object.metadata.annotations['dapr.io/enabled'].trim().lowerAscii()
          in ['true', 't', 'yes', 'y', 'on', '1']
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
