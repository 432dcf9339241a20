apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "perdure.metadata" (list $ "operator") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: perdure-operator
  labels:
    {{- include "perdure.labels" (list $ "operator") | nindent 4 }}
rules:
  - apiGroups: [dapr.io]
    resources: [configurations, components, workflowaccesspolicies]
    verbs: [get, list, watch]
  - apiGroups: [dapr.io]
    resources: [configurations/status, workflowaccesspolicies/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  # The pod that a sidecar's token names, and those that have a sidecar or lack one.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list]
  {{- if include "perdure.namespaceSelector" (.Values.namespaceSelector | default dict) }}
  # To read Secrets in the served namespaces. operator-secret-access.yaml limits these.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [perdure-secret-reader]
    verbs: [get, bind]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    verbs: [create]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    resourceNames: [perdure-secret-reader]
    verbs: [list, delete]
  {{- else }}
  # The Secrets that a sidecar's Components name. Every namespace is served.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
  {{- end }}
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  # To keep their caBundle.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [perdure-sidecar-injector, perdure-validator]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: perdure-operator
  labels:
    {{- include "perdure.labels" (list $ "operator") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: perdure-operator}
subjects:
  - {kind: ServiceAccount, name: perdure-operator, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "perdure.metadata" (list $ "operator") | nindent 2 }}
rules:
  # Kubernetes cannot limit `create` by name.
  - apiGroups: [""]
    resources: [secrets, configmaps]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [perdure-ca, perdure-scheduler-tls, perdure-scheduler-etcd-tls, perdure-etcd-tls]
    verbs: [get, update]
  # To replace the certificate authorities: the progress, and the restarts that etcd needs.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [perdure-ca-replacement]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [pods/eviction]
    resourceNames: [{{ range until 5 }}{{ if . }}, {{ end }}perdure-etcd-{{ . }}{{ end }}]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "perdure.metadata" (list $ "operator") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: perdure-operator}
subjects:
  - {kind: ServiceAccount, name: perdure-operator, namespace: {{ .Release.Namespace | quote }}}
