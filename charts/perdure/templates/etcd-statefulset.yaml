{{- if not .Values.etcd.external.endpoints -}}
{{- $domain := include "perdure.domain" (list $ "etcd") -}}
{{- include "perdure.checkEtcdReplicas" . -}}
{{- $replicas := include "perdure.replicas" (list $ "etcd") | int -}}
{{- $members := list -}}
{{- range until $replicas -}}
{{- $members = append $members (printf "perdure-etcd-%d=https://perdure-etcd-%d.%s:2380" . . $domain) -}}
{{- end -}}
{{- /* 3.6 renamed a flag, and 3.7 dropped the old name. A tag that is no version gets the old one. */ -}}
{{- $version := regexFind "^v?[0-9]+\\.[0-9]+" .Values.etcd.image.tag | default "3.5" -}}
{{- $prefix := ternary "" "experimental-" (semverCompare ">=3.6" $version) -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "perdure.metadata" (list $ "etcd") | nindent 2 }}
spec:
  replicas: {{ $replicas }}
  serviceName: perdure-etcd
  # No member is ready until most of them run.
  podManagementPolicy: Parallel
  minReadySeconds: 5
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Retain, whenScaled: Retain}
  selector:
    matchLabels:
      {{- include "perdure.selectorLabels" "etcd" | nindent 6 }}
  template:
    metadata:
      {{- include "perdure.podMetadata" (list $ "etcd") | nindent 6 }}
    spec:
      automountServiceAccountToken: false
      {{- include "perdure.podSpec" (list $ "etcd") | nindent 6 }}
      containers:
        - name: etcd
          image: {{ print .Values.etcd.image.repository ":" .Values.etcd.image.tag | quote }}
          imagePullPolicy: {{ .Values.etcd.image.pullPolicy }}
          command: [etcd]
          args:
            - --name=$(POD_NAME)
            - --data-dir=/var/lib/etcd/data
            - --logger=zap
            # To etcd, 0.0.0.0 means IPv6 too.
            - --listen-client-urls=https://0.0.0.0:2379
            - --listen-peer-urls=https://0.0.0.0:2380
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --advertise-client-urls=https://$(POD_NAME).{{ $domain }}:2379
            # A member that has data ignores these three, so a restart needs no script.
            - --initial-advertise-peer-urls=https://$(POD_NAME).{{ $domain }}:2380
            - --initial-cluster={{ join "," $members }}
            - --initial-cluster-token=perdure
            # A member that comes back does not force a leader election.
            - --pre-vote=true
            - --enable-grpc-gateway=false
            {{- if $prefix }}
            # A member keeps this many writes in memory. It is the default only from 3.6.
            - --snapshot-count=10000
            {{- end }}
            # This CA signs nothing but the members' certificate and the scheduler's.
            - --client-cert-auth=true
            - --trusted-ca-file=/var/run/perdure/tls/ca.crt
            - --cert-file=/var/run/perdure/tls/tls.crt
            - --key-file=/var/run/perdure/tls/tls.key
            - --peer-client-cert-auth=true
            - --peer-trusted-ca-file=/var/run/perdure/tls/ca.crt
            - --peer-cert-file=/var/run/perdure/tls/tls.crt
            - --peer-key-file=/var/run/perdure/tls/tls.key
            # A peer is known by its certificate's name. etcd would otherwise look up the address
            # it calls from, and refuse a new pod until DNS caught up.
            - --peer-cert-allowed-cn=perdure-etcd
            - --{{ $prefix }}peer-skip-client-san-verification=true
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: metrics, containerPort: 2381}
          # No liveness probe: /health fails without a quorum, which restarts would only delay.
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{ .Values.etcd.resources | default dict | toJson }}
          securityContext:
            {{- include "perdure.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/etcd}
            - {name: tls, mountPath: /var/run/perdure/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: perdure-etcd-tls, defaultMode: 0440}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
        {{- /* It cannot be edited, so Kubernetes refuses a resize too. Earlier releases had three. */}}
        {{- if ne $replicas 3 }}
        annotations: {perdure.io/etcd-members: {{ quote $replicas }}}
        {{- end }}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.etcd.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.etcd.storage.size }}}
---
{{ include "perdure.disruptionBudget" (list $ "etcd") }}
{{- end }}
