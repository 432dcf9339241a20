# Generated from perdure.manifests by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: workflowaccesspolicies.dapr.io
spec:
  group: dapr.io
  scope: Namespaced
  names:
    kind: WorkflowAccessPolicy
    listKind: WorkflowAccessPolicyList
    singular: workflowaccesspolicy
    plural: workflowaccesspolicies
    categories:
    - dapr
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Accepted
      type: string
      jsonPath: .status.conditions[?(@.type=="Accepted")].status
    - name: Enforced
      type: string
      jsonPath: .status.conditions[?(@.type=="Enforced")].status
    - name: Why
      type: string
      jsonPath: .status.conditions[?(@.type=="Enforced")].reason
    - name: Sidecars
      type: integer
      jsonPath: .status.sidecars.running
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Accepted")].message
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    subresources:
      status: {}
    schema:
      openAPIV3Schema:
        description: Which other apps may use an app's workflows and activities.
        type: object
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: The rules.
            type: object
            properties:
              rules:
                description: What other apps may do. Whatever no rule of any policy allows is denied.
                type: array
                maxItems: 100
                items:
                  description: Grants some apps access to some workflows and activities.
                  type: object
                  required:
                  - callers
                  properties:
                    callers:
                      description: The apps that are granted access.
                      type: array
                      minItems: 1
                      maxItems: 100
                      items:
                        description: An app to which a rule grants access.
                        type: object
                        required:
                        - appID
                        properties:
                          appID:
                            description: The exact ID of an app in this namespace.
                            type: string
                            minLength: 1
                            maxLength: 256
                            pattern: ^[^\s*?\[\],/]+$
                        x-kubernetes-preserve-unknown-fields: true
                    workflows:
                      description: The workflows that they may act on.
                      type: array
                      maxItems: 100
                      items:
                        description: What a rule's callers may do with some workflows.
                        type: object
                        required:
                        - name
                        - operations
                        properties:
                          name:
                            description: A workflow's name, or a glob.
                            type: string
                            minLength: 1
                            maxLength: 256
                          requires:
                            description: Events that have to be in the caller's signed, propagated history,
                              in this order.
                            type: array
                            maxItems: 20
                            items:
                              description: An event that has to be in the history which the caller propagates.
                              type: object
                              required:
                              - eventType
                              - name
                              - appID
                              properties:
                                eventType:
                                  description: What happened. A workflow here is a child of the one whose
                                    history it is.
                                  type: string
                                  enum:
                                  - activity.started
                                  - activity.completed
                                  - workflow.started
                                  - workflow.completed
                                  - event.raised
                                name:
                                  description: The exact name of the activity, the child workflow or the
                                    event.
                                  type: string
                                  minLength: 1
                                  maxLength: 256
                                appID:
                                  description: The app in whose history it has to be.
                                  type: string
                                  minLength: 1
                                  maxLength: 256
                                  pattern: ^[^\s*?\[\],/]+$
                              x-kubernetes-preserve-unknown-fields: true
                          operations:
                            description: What the callers may do.
                            type: array
                            minItems: 1
                            maxItems: 8
                            items:
                              type: string
                              enum:
                              - schedule
                              - terminate
                              - raise
                              - pause
                              - resume
                              - purge
                              - get
                              - rerun
                        x-kubernetes-preserve-unknown-fields: true
                    activities:
                      description: The activities that they may schedule.
                      type: array
                      maxItems: 100
                      items:
                        description: The activities that a rule's callers may schedule.
                        type: object
                        required:
                        - name
                        properties:
                          name:
                            description: An activity's name, or a glob.
                            type: string
                            minLength: 1
                            maxLength: 256
                          requires:
                            description: Events that have to be in the caller's signed, propagated history,
                              in this order.
                            type: array
                            maxItems: 20
                            items:
                              description: An event that has to be in the history which the caller propagates.
                              type: object
                              required:
                              - eventType
                              - name
                              - appID
                              properties:
                                eventType:
                                  description: What happened. A workflow here is a child of the one whose
                                    history it is.
                                  type: string
                                  enum:
                                  - activity.started
                                  - activity.completed
                                  - workflow.started
                                  - workflow.completed
                                  - event.raised
                                name:
                                  description: The exact name of the activity, the child workflow or the
                                    event.
                                  type: string
                                  minLength: 1
                                  maxLength: 256
                                appID:
                                  description: The app in whose history it has to be.
                                  type: string
                                  minLength: 1
                                  maxLength: 256
                                  pattern: ^[^\s*?\[\],/]+$
                              x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-preserve-unknown-fields: true
                  x-kubernetes-preserve-unknown-fields: true
            x-kubernetes-preserve-unknown-fields: true
          scopes:
            description: The apps that it protects. Empty means all.
            type: array
            items:
              type: string
              minLength: 1
              maxLength: 256
              pattern: ^[^\s*?\[\],/]+$
          status:
            description: Whether the policy is in effect, as the operator reports it.
            type: object
            properties:
              observedGeneration:
                description: The generation that the operator last checked.
                type: integer
              conditions:
                description: Accepted and Enforced.
                type: array
                items:
                  type: object
                  properties:
                    type:
                      type: string
                    status:
                      type: string
                    reason:
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      type: integer
                    lastTransitionTime:
                      type: string
                      format: date-time
              problems:
                description: Why a sidecar refuses this generation.
                type: array
                items:
                  type: string
              sidecars:
                description: The sidecars that are connected to the operator, and whose apps are in the
                  scopes.
                type: object
                properties:
                  running:
                    type: integer
                  needUpgrade:
                    description: How many are of a release that enforces no policy.
                    type: integer
                  podsToUpgrade:
                    description: The first few of the pods that enforce no policy.
                    type: array
                    items:
                      type: string
              scopesWithoutSidecars:
                description: The apps in the scopes that have no sidecar connected.
                type: array
                items:
                  type: string
              operators:
                description: The sidecars that each operator replica serves.
                type: object
                additionalProperties:
                  type: object
                  properties:
                    running:
                      type: integer
                    needUpgrade:
                      type: integer
                    podsToUpgrade:
                      description: The first few of the pods that enforce no policy.
                      type: array
                      items:
                        type: string
                    apps:
                      description: The apps of these sidecars that the scopes name.
                      type: array
                      items:
                        type: string
        x-kubernetes-preserve-unknown-fields: true
