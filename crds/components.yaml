# Generated from perdure.manifests by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: components.dapr.io
spec:
  group: dapr.io
  scope: Namespaced
  names:
    kind: Component
    listKind: ComponentList
    singular: component
    plural: components
    categories:
    - dapr
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Type
      type: string
      jsonPath: .spec.type
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A state store, a secret store or another service that sidecars use.
        type: object
        properties:
          apiVersion:
            description: Always dapr.io/v1alpha1.
            type: string
          kind:
            description: Configuration or Component.
            type: string
          spec:
            description: What the Component is and how to reach it.
            type: object
            properties:
              type:
                description: Such as state.postgresql.
                type: string
              version:
                description: The version of the type.
                type: string
              metadata:
                description: The settings of the type.
                type: array
                maxItems: 1000
                items:
                  type: object
                  properties:
                    name:
                      description: The setting's name, in any case.
                      type: string
                    value:
                      description: The value. {appID}, {namespace}, {podName} and {uuid} in it are replaced.
                      x-kubernetes-preserve-unknown-fields: true
                    secretKeyRef:
                      description: Takes the value from a secret.
                      type: object
                      properties:
                        name:
                          description: The secret's name.
                          type: string
                        key:
                          description: The key within the secret. The default is the secret's name.
                          type: string
                      required:
                      - name
                      x-kubernetes-preserve-unknown-fields: true
                      x-kubernetes-validations:
                      - rule: 'size(dyn(self)) == (has(dyn(self).name) ? 1 : 0) + (has(dyn(self).key)
                          ? 1 : 0)'
                        message: has a key that is not known. Use only name, key.
                    envRef:
                      description: Takes the value from this environment variable of the sidecar, if there
                        is no value.
                      type: string
                    description:
                      description: Legal in Dapr. Perdure does not use it.
                      x-kubernetes-preserve-unknown-fields: true
                    key:
                      description: 'Refused here: it belongs under secretKeyRef.'
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - name
                  x-kubernetes-preserve-unknown-fields: true
                  x-kubernetes-validations:
                  - rule: '!has(dyn(self).key)'
                    message: key is in the wrong place. Put it under secretKeyRef.
                  - rule: 'size(dyn(self)) == (has(dyn(self).name) ? 1 : 0) + (has(dyn(self).value) ?
                      1 : 0) + (has(dyn(self).secretKeyRef) ? 1 : 0) + (has(dyn(self).envRef) ? 1 : 0)
                      + (has(dyn(self).description) ? 1 : 0) + (has(dyn(self).key) ? 1 : 0)'
                    message: has a key that is not known. Use only name, value, secretKeyRef, envRef.
              initTimeout:
                description: Legal in Dapr. Perdure does not use it.
                x-kubernetes-preserve-unknown-fields: true
              ignoreErrors:
                description: Legal in Dapr. Perdure does not use it.
                x-kubernetes-preserve-unknown-fields: true
              scopes:
                description: 'Refused here: it belongs at the top, beside spec.'
                x-kubernetes-preserve-unknown-fields: true
              auth:
                description: 'Refused here: it belongs at the top, beside spec.'
                x-kubernetes-preserve-unknown-fields: true
              actorStateStore:
                description: 'Refused here: it belongs in spec.metadata, as an item with a name and a
                  value.'
                x-kubernetes-preserve-unknown-fields: true
            required:
            - type
            x-kubernetes-preserve-unknown-fields: true
            x-kubernetes-validations:
            - rule: '!has(dyn(self).scopes)'
              message: scopes is in the wrong place. Put it at the top, beside spec.
            - rule: '!has(dyn(self).auth)'
              message: auth is in the wrong place. Put it at the top, beside spec.
            - rule: '!has(dyn(self).actorStateStore)'
              message: actorStateStore is in the wrong place. Put it in spec.metadata, as an item with
                a name and a value.
          auth:
            description: Where its secrets are.
            type: object
            properties:
              secretStore:
                description: The name of the secret store Component that secretKeyRef reads.
                type: string
              scopes:
                description: 'Refused here: it belongs at the top, beside spec.'
                x-kubernetes-preserve-unknown-fields: true
            x-kubernetes-preserve-unknown-fields: true
            x-kubernetes-validations:
            - rule: '!has(dyn(self).scopes)'
              message: scopes is in the wrong place. Put it at the top, beside spec.
          scopes:
            description: The app ids that load it. Empty means all.
            type: array
            maxItems: 1000
            items:
              type: string
          metadata:
            type: object
        required:
        - spec
