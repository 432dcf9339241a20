{{- /* Only the control plane's pods. A policy on an app's pod would close the app's own ports too. */ -}}
{{- define "perdure.peer" -}}
podSelector:
  matchLabels:
    {{- include "perdure.selectorLabels" . | nindent 4 }}
{{- end }}

{{- define "perdure.sidecarPeers" -}}
{{- $namespaces := .Values.namespaceSelector | default dict | toJson -}}
- namespaceSelector: {{ $namespaces }}
  podSelector:
    matchLabels: {dapr.io/sidecar-injected: "true"}
- namespaceSelector: {{ $namespaces }}
  podSelector:
    matchExpressions: [{key: perdure.io/sidecar, operator: Exists}]
{{- end }}

{{- /* To any address, since a node may run a DNS cache. OpenShift's DNS pods listen on 5353. */ -}}
{{- define "perdure.dnsPorts" -}}
[{protocol: UDP, port: 53}, {protocol: TCP, port: 53}, {protocol: UDP, port: 5353}, {protocol: TCP, port: 5353}]
{{- end }}

{{- if (.Values.networkPolicy).enabled }}
{{- $scrapers := .Values.networkPolicy.metricsFrom | default list | toJson }}
{{- $ownEtcd := not .Values.etcd.external.endpoints }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "perdure.metadata" (list $ "operator") | nindent 2 }}
spec:
  {{- include "perdure.peer" "operator" | nindent 2 }}
  # No selector names the API server, so calls to it and from it are not restricted.
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9443}]
    - ports: [{port: 6500}]
      from:
        {{- include "perdure.sidecarPeers" . | nindent 8 }}
    - ports: [{port: 9090}]
      from: {{ $scrapers }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "perdure.metadata" (list $ "scheduler") | nindent 2 }}
spec:
  {{- include "perdure.peer" "scheduler" | nindent 2 }}
  policyTypes: [Ingress{{ if $ownEtcd }}, Egress{{ end }}]
  ingress:
    - ports: [{port: 50006}]
      from:
        {{- include "perdure.sidecarPeers" . | nindent 8 }}
        - {{- include "perdure.peer" "operator" | nindent 10 }}
    - ports: [{port: 9090}]
      from: {{ $scrapers }}
  {{- if $ownEtcd }}
  egress:
    - ports: {{ include "perdure.dnsPorts" . }}
    - ports: [{port: 2379}]
      to:
        - {{- include "perdure.peer" "etcd" | nindent 10 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "perdure.metadata" (list $ "etcd") | nindent 2 }}
spec:
  {{- include "perdure.peer" "etcd" | nindent 2 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 2379}]
      from:
        - {{- include "perdure.peer" "scheduler" | nindent 10 }}
        - {{- include "perdure.peer" "operator" | nindent 10 }}
    - ports: [{port: 2380}]
      from:
        - {{- include "perdure.peer" "etcd" | nindent 10 }}
    - ports: [{port: 2381}]
      from: {{ $scrapers }}
  egress:
    - ports: {{ include "perdure.dnsPorts" . }}
    - ports: [{port: 2380}]
      to:
        - {{- include "perdure.peer" "etcd" | nindent 10 }}
  {{- end }}
{{- end }}
