{{- /*
With a namespaceSelector, the operator reads Secrets through a RoleBinding that it makes in each
served namespace. The two policies close the ways in which its own rights could reach the others.
*/}}
{{- $selector := .Values.namespaceSelector | default dict }}
{{- if include "perdure.namespaceSelector" $selector }}
{{- $account := printf "system:serviceaccount:%s:perdure-operator" .Release.Namespace }}
{{- $terms := $selector.matchExpressions | default list }}
{{- range $key, $value := $selector.matchLabels }}
{{- $terms = append $terms (dict "key" $key "operator" "In" "values" (list $value)) }}
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: perdure-secret-reader
  labels:
    {{- include "perdure.labels" (list $ "operator") | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: perdure-operator-bindings
  labels:
    {{- include "perdure.labels" (list $ "operator") | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [rbac.authorization.k8s.io], apiVersions: ["*"], resources: [rolebindings], operations: [CREATE]}
  matchConditions:
    - name: by-the-operator
      expression: request.userInfo.username == {{ toJson $account }}
  validations:
    - expression: >-
        object.metadata.name == 'perdure-secret-reader'
        && object.roleRef.kind == 'ClusterRole' && object.roleRef.name == 'perdure-secret-reader'
        && object.subjects.all(each, each.kind == 'ServiceAccount'
        && each.name == 'perdure-operator' && each.namespace == {{ toJson .Release.Namespace }})
      message: Perdure's operator may bind only the role perdure-secret-reader, and only to itself.
    {{- range $terms }}
    {{- $test := printf "%s in namespaceObject.metadata.labels" (toJson .key) }}
    {{- if .values }}
    {{- $test = printf "%s && namespaceObject.metadata.labels[%s] in %s" $test (toJson .key) (toJson .values) }}
    {{- end }}
    - expression: {{ printf "%s(%s)" (ternary "" "!" (has .operator (list "In" "Exists"))) $test | toJson }}
      message: Perdure's operator may read Secrets only in the namespaces that match its selector.
    {{- end }}
---
# Kubernetes cannot limit a patch to one field. A webhook that was given other namespaces could add
# a container to their pods, and read their Secrets through it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: perdure-operator-webhooks
  labels:
    {{- include "perdure.labels" (list $ "operator") | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [admissionregistration.k8s.io]
        apiVersions: [v1]
        resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
        operations: [UPDATE]
  matchConditions:
    - name: by-the-operator
      expression: request.userInfo.username == {{ toJson $account }}
  validations:
    - expression: >-
        object.webhooks.all(new, oldObject.webhooks.exists(old, new.name == old.name
        {{- range list "rules" "namespaceSelector" "objectSelector" "matchConditions" "failurePolicy" "clientConfig.?service" "clientConfig.?url" }}
        && new.?{{ . }} == old.?{{ . }}
        {{- end }}))
      message: Perdure's operator may not change which requests its webhooks get, or where they go.
{{- range list "perdure-operator-bindings" "perdure-operator-webhooks" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
  labels:
    {{- include "perdure.labels" (list $ "operator") | nindent 4 }}
spec:
  policyName: {{ . }}
  validationActions: [Deny]
{{- end }}
{{- end }}
