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
  # The pod that a sidecar's token names, and the Secrets that its Components name.
  - apiGroups: [""]
    resources: [pods, secrets]
    verbs: [get]
  # To see when an app's last pod without Perdure has gone, before an import from Dapr.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  # To keep its caBundle.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [perdure-sidecar-injector]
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
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [perdure-ca, perdure-scheduler-tls, perdure-scheduler-etcd-tls, perdure-etcd-tls]
    verbs: [update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "perdure.metadata" (list $ "operator") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: perdure-operator}
subjects:
  - {kind: ServiceAccount, name: perdure-operator, namespace: {{ .Release.Namespace | quote }}}
