{{- $external := .Values.etcd.external -}}
{{- if and $external.tlsSecret (not $external.endpoints) -}}
{{- fail "etcd.external.tlsSecret is for an etcd that you run. Set etcd.external.endpoints too, or remove it." -}}
{{- end -}}
{{- if and $external.tlsSecret (contains "http://" (join "," $external.endpoints)) -}}
{{- fail "etcd.external.tlsSecret cannot be used with http:// endpoints. Write them as HOST:PORT." -}}
{{- end -}}
{{- if and $external.userSecret (not $external.endpoints) -}}
{{- fail "etcd.external.userSecret is for an etcd that you run. Set etcd.external.endpoints too, or remove it." -}}
{{- end -}}
{{- $etcdSecret := ternary "perdure-scheduler-etcd-tls" $external.tlsSecret (empty $external.endpoints) -}}
{{- $endpoints := join "," $external.endpoints | default (include "perdure.addresses" (list $ "etcd" 2379 (include "perdure.replicas" (list $ "etcd")))) -}}
{{- $replicas := include "perdure.replicas" (list $ "scheduler") -}}
{{- include "perdure.checkSchedulerReplicas" . -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "perdure.metadata" (list $ "scheduler") | nindent 2 }}
spec:
  replicas: {{ $replicas }}
  serviceName: perdure-scheduler
  podManagementPolicy: Parallel
  # Gives sidecars time to find a replica's new address before the next one goes.
  minReadySeconds: 5
  selector:
    matchLabels:
      {{- include "perdure.selectorLabels" "scheduler" | nindent 6 }}
  template:
    metadata:
      {{- include "perdure.podMetadata" (list $ "scheduler") | nindent 6 }}
    spec:
      automountServiceAccountToken: false
      {{- include "perdure.podSpec" (list $ "scheduler") | nindent 6 }}
      containers:
        - name: scheduler
          image: {{ include "perdure.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - scheduler
            - --id=$(POD_NAME)
            - --replica-count={{ $replicas }}
            - --tls-cert=/var/run/perdure/tls/tls.crt
            - --tls-key=/var/run/perdure/tls/tls.key
            - --tls-ca=/var/run/perdure/tls/ca.crt
            - {{ print "--etcd-endpoints=" $endpoints | quote }}
            {{- if $etcdSecret }}
            - --etcd-cert=/var/run/perdure/etcd-tls/tls.crt
            - --etcd-key=/var/run/perdure/etcd-tls/tls.key
            - --etcd-ca=/var/run/perdure/etcd-tls/ca.crt
            {{- end }}
            {{- if $external.userSecret }}
            - --etcd-client-username=$(ETCD_USERNAME)
            {{- end }}
            {{- include "perdure.logArgs" . | nindent 12 }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- with $external.userSecret }}
            - name: ETCD_USERNAME
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: username}}
            - name: PERDURE_ETCD_PASSWORD
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: password}}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 50006}
            - {name: healthz, containerPort: 8080}
            - {name: metrics, containerPort: 9090}
          # No liveness probe: /healthz fails during an etcd outage, which a restart would not cure.
          readinessProbe:
            httpGet: {path: /healthz, port: healthz}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{ .Values.scheduler.resources | default dict | toJson }}
          securityContext:
            {{- include "perdure.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: tls, mountPath: /var/run/perdure/tls, readOnly: true}
            {{- if $etcdSecret }}
            - {name: etcd-tls, mountPath: /var/run/perdure/etcd-tls, readOnly: true}
            {{- end }}
      # On a first install the pod waits here until the operator has written its Secrets.
      volumes:
        - name: tls
          secret: {secretName: perdure-scheduler-tls, defaultMode: 0440}
        {{- with $etcdSecret }}
        - name: etcd-tls
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
---
{{ include "perdure.disruptionBudget" (list $ "scheduler") }}
