apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "perdure.metadata" (list $ "operator") | nindent 2 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "perdure.selectorLabels" "operator" | nindent 6 }}
  template:
    metadata:
      {{- include "perdure.podMetadata" (list $ "operator") | nindent 6 }}
    spec:
      serviceAccountName: perdure-operator
      {{- include "perdure.podSpec" (list $ "operator") | nindent 6 }}
      containers:
        - name: operator
          image: {{ include "perdure.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - operator
            - {{ print "--sidecar-image=" (include "perdure.image" .) | quote }}
            - --sidecar-image-pull-policy={{ .Values.image.pullPolicy }}
            - --scheduler-host-address={{ include "perdure.schedulerAddresses" . }}
            - --scheduler-replica-count={{ include "perdure.replicas" (list $ "scheduler") }}
            - --{{ if not .Values.operator.nativeSidecar }}no-{{ end }}native-sidecar
            {{- range $resource, $amount := .Values.operator.sidecarRequests }}
            - {{ printf "--sidecar-%s-request=%s" $resource (toJson $amount | trimAll "\"") | quote }}
            {{- end }}
            {{- if .Values.besideDapr }}
            - --beside-dapr
            {{- end }}
            - --certificate-lifetime={{ .Values.operator.certificateLifetime }}
            - --cluster-domain={{ .Values.clusterDomain }}
            - --listen-address=0.0.0.0
            {{- with include "perdure.namespaceSelector" (.Values.namespaceSelector | default dict) }}
            - {{ print "--namespace-selector=" . | quote }}
            {{- end }}
            {{- include "perdure.logArgs" . | nindent 12 }}
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: webhook, containerPort: 9443}
            - {name: delivery, containerPort: 6500}
            - {name: healthz, containerPort: 8080}
            - {name: metrics, containerPort: 9090}
          readinessProbe:
            httpGet: {path: /healthz, port: healthz}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            # Keeps admitting pods until the Service has stopped sending them here.
            preStop: {sleep: {seconds: 5}}
          resources: {{ .Values.operator.resources | default dict | toJson }}
          securityContext:
            {{- include "perdure.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        # In memory, because it holds a private key.
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
---
{{ include "perdure.disruptionBudget" (list $ "operator") }}
