{{- /*
Dapr's webhook lets a pod through when its injector is down. Such a pod's activities would fail at
their first call to Dapr, so it is refused, and its controller tries again. A mutating webhook cannot
decide that, because it does not know whether Dapr's is still to come.
*/}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: perdure-beside-daprd
  labels:
    {{- include "perdure.labels" (list $ "operator") | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    objectSelector:
      matchLabels: {perdure.io/sidecar: beside-daprd}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  validations:
    - expression: >-
        ['daprd', 'perdure'].all(name, object.spec.containers.exists(c, c.name == name)
        || (has(object.spec.initContainers) && object.spec.initContainers.exists(c, c.name == name)))
      message: >-
        The pod asks for both daprd and Perdure, and Dapr's injector did not add daprd. Check that
        the injector is running and serves this namespace. To run Perdure alone, remove
        dapr.io/enabled and keep perdure.io/enabled.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: perdure-beside-daprd
  labels:
    {{- include "perdure.labels" (list $ "operator") | nindent 4 }}
spec:
  policyName: perdure-beside-daprd
  validationActions: [Deny]
