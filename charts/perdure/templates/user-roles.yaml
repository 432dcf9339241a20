{{- /* Kubernetes adds these to its built-in roles. With Dapr's CRDs, that is Dapr's to decide. */ -}}
{{- if and .Values.crds.install (not .Values.besideDapr) -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: perdure-view
  labels:
    {{- include "perdure.labels" (list $ "roles") | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  # Not Components, which may hold a password.
  - apiGroups: [dapr.io]
    resources: [configurations, workflowaccesspolicies]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: perdure-edit
  labels:
    {{- include "perdure.labels" (list $ "roles") | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - apiGroups: [dapr.io]
    resources: [configurations, components, workflowaccesspolicies]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
{{- end }}
