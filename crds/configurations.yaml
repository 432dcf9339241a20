# Generated from perdure.manifests by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: configurations.dapr.io
spec:
  group: dapr.io
  scope: Namespaced
  names:
    kind: Configuration
    listKind: ConfigurationList
    singular: configuration
    plural: configurations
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
    - name: Resolved
      type: string
      jsonPath: .status.conditions[?(@.type=="ReferencesResolved")].status
    - name: Fast-Path
      type: string
      jsonPath: .status.fastPath.state
    - name: Why
      type: string
      jsonPath: .status.fastPath.reason
    - name: Limits
      type: string
      jsonPath: .status.summary.limits
    - name: Retention
      type: string
      jsonPath: .status.summary.retention
    - name: Sidecars
      type: integer
      jsonPath: .status.sidecars.running
    - name: To-Restart
      type: integer
      jsonPath: .status.sidecars.needRestart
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
        description: The settings of the sidecars that name it.
        type: object
        properties:
          apiVersion:
            description: Always dapr.io/v1alpha1.
            type: string
          kind:
            description: Configuration or Component.
            type: string
          spec:
            description: The settings.
            type: object
            properties:
              features:
                description: Feature gates. Of several entries for one name, the last counts.
                type: array
                maxItems: 1000
                items:
                  type: object
                  properties:
                    name:
                      description: The gate's case-sensitive name, such as WorkflowsFastPath.
                      type: string
                    enabled:
                      description: 'Whether it is on. Type: boolean, with or without quotes.'
                      x-kubernetes-preserve-unknown-fields: true
                      enum:
                      - true
                      - false
                      - 'true'
                      - 'false'
                  required:
                  - name
                  x-kubernetes-preserve-unknown-fields: true
              workflow:
                description: Concurrency limits, activity policies and retention.
                type: object
                properties:
                  maxConcurrentWorkflowInvocations:
                    description: 'Workflow turns executing at once in one sidecar. Type: integer, with
                      or without quotes.'
                    x-kubernetes-int-or-string: true
                    maxLength: 64
                    x-kubernetes-validations:
                    - rule: 'type(self) == int ? self >= -2147483648 && self < 2147483648 : (self == ''''
                        || int(self) >= -2147483648 && int(self) < 2147483648)'
                      message: must be a whole number under 2147483648. Write plain digits, as in 100.
                  maxConcurrentActivityInvocations:
                    description: 'Activities executing at once in one sidecar. Type: integer, with or
                      without quotes.'
                    x-kubernetes-int-or-string: true
                    maxLength: 64
                    x-kubernetes-validations:
                    - rule: 'type(self) == int ? self >= -2147483648 && self < 2147483648 : (self == ''''
                        || int(self) >= -2147483648 && int(self) < 2147483648)'
                      message: must be a whole number under 2147483648. Write plain digits, as in 100.
                  globalMaxConcurrentWorkflowInvocations:
                    description: 'Workflow turns executing at once across the app''s replicas. Type: integer,
                      with or without quotes.'
                    x-kubernetes-int-or-string: true
                    maxLength: 64
                    x-kubernetes-validations:
                    - rule: 'type(self) == int ? self >= -2147483648 && self < 2147483648 : (self == ''''
                        || int(self) >= -2147483648 && int(self) < 2147483648)'
                      message: must be a whole number under 2147483648. Write plain digits, as in 100.
                  globalMaxConcurrentActivityInvocations:
                    description: 'Activities executing at once across the app''s replicas. Type: integer,
                      with or without quotes.'
                    x-kubernetes-int-or-string: true
                    maxLength: 64
                    x-kubernetes-validations:
                    - rule: 'type(self) == int ? self >= -2147483648 && self < 2147483648 : (self == ''''
                        || int(self) >= -2147483648 && int(self) < 2147483648)'
                      message: must be a whole number under 2147483648. Write plain digits, as in 100.
                  workflowConcurrencyLimits:
                    description: Limits on the turns of workflows, by name.
                    type: array
                    maxItems: 1000
                    items:
                      type: object
                      properties:
                        name:
                          description: The exact, case-sensitive name of the workflow or activity.
                          type: string
                        maxConcurrent:
                          description: 'How many may execute at once. Zero or less means no limit. Type:
                            integer, with or without quotes.'
                          x-kubernetes-int-or-string: true
                          maxLength: 64
                          x-kubernetes-validations:
                          - rule: 'type(self) == int ? self >= -2147483648 && self < 2147483648 : (self
                              == '''' || int(self) >= -2147483648 && int(self) < 2147483648)'
                            message: must be a whole number under 2147483648. Write plain digits, as in
                              100.
                        dispatchMode:
                          description: Legal in Dapr. Perdure does not use it.
                          x-kubernetes-preserve-unknown-fields: true
                      x-kubernetes-preserve-unknown-fields: true
                      x-kubernetes-validations:
                      - rule: 'size(dyn(self)) == (has(dyn(self).name) ? 1 : 0) + (has(dyn(self).maxConcurrent)
                          ? 1 : 0) + (has(dyn(self).dispatchMode) ? 1 : 0)'
                        message: has a key that is not known. Use only name, maxConcurrent.
                  activityConcurrencyLimits:
                    description: Limits on activities, by name.
                    type: array
                    maxItems: 1000
                    items:
                      type: object
                      properties:
                        name:
                          description: The exact, case-sensitive name of the workflow or activity.
                          type: string
                        maxConcurrent:
                          description: 'How many may execute at once. Zero or less means no limit. Type:
                            integer, with or without quotes.'
                          x-kubernetes-int-or-string: true
                          maxLength: 64
                          x-kubernetes-validations:
                          - rule: 'type(self) == int ? self >= -2147483648 && self < 2147483648 : (self
                              == '''' || int(self) >= -2147483648 && int(self) < 2147483648)'
                            message: must be a whole number under 2147483648. Write plain digits, as in
                              100.
                        dispatchMode:
                          description: Legal in Dapr. Perdure does not use it.
                          x-kubernetes-preserve-unknown-fields: true
                      x-kubernetes-preserve-unknown-fields: true
                      x-kubernetes-validations:
                      - rule: 'size(dyn(self)) == (has(dyn(self).name) ? 1 : 0) + (has(dyn(self).maxConcurrent)
                          ? 1 : 0) + (has(dyn(self).dispatchMode) ? 1 : 0)'
                        message: has a key that is not known. Use only name, maxConcurrent.
                  onReplayError:
                    description: 'When a running workflow''s code no longer matches its history: stall,
                      the default, or fail.'
                    type: string
                    maxLength: 64
                    x-kubernetes-validations:
                    - rule: self.lowerAscii() in ['', 'stall', 'fail']
                      message: is not a known choice. Write stall or fail.
                  activityPolicies:
                    description: Timeouts and more, by activity name. For each field, the first match
                      that sets it counts.
                    type: array
                    maxItems: 1000
                    items:
                      type: object
                      properties:
                        name:
                          description: A case-sensitive glob for the activity's name, such as charge*
                            or *.
                          type: string
                          minLength: 1
                        timeout:
                          description: 'How long a worker has to answer before the activity fails. There
                            is no limit by default. Type: duration, such as 90s or 2h45m.'
                          x-kubernetes-int-or-string: true
                          maxLength: 64
                          x-kubernetes-validations:
                          - rule: "type(self) == int ? false : (self == '' || self.matches('^[+-]?(0|([0-9.]+([nu\xB5\
                              \u03BCm]?s|m|h))+)$') && duration(self) > duration('0s'))"
                            message: 'must be a duration above zero. Write it like 90s, 1.5h or 2h45m.
                              There is no unit for days: a day is 24h and a week 168h.'
                        maxDeliveries:
                          description: 'How many workers may be lost while they hold it before its workflow
                            stalls. Default: 10. Type: integer, with or without quotes.'
                          x-kubernetes-int-or-string: true
                          maxLength: 64
                          x-kubernetes-validations:
                          - rule: 'type(self) == int ? self > 0 && self < 2147483648 : (self == '''' ||
                              int(self) > 0 && int(self) < 2147483648)'
                            message: must be a whole number above zero and under 2147483648. Write plain
                              digits, as in 10.
                        onMissing:
                          description: 'When no worker has the activity: fail it, which is the default,
                            or stall its workflow.'
                          type: string
                          maxLength: 64
                          x-kubernetes-validations:
                          - rule: self.lowerAscii() in ['', 'stall', 'fail']
                            message: is not a known choice. Write stall or fail.
                        rateLimit:
                          description: How often the matching activities, together, may be handed to workers.
                          type: object
                          properties:
                            count:
                              description: 'How many hand-overs each period allows. Type: integer, with
                                or without quotes.'
                              x-kubernetes-int-or-string: true
                              maxLength: 64
                              x-kubernetes-validations:
                              - rule: 'type(self) == int ? self > 0 && self < 2147483648 : (self == ''''
                                  || int(self) > 0 && int(self) < 2147483648)'
                                message: must be a whole number above zero and under 2147483648. Write
                                  plain digits, as in 10.
                            per:
                              description: 'The length of the period. Default: 1s. Type: duration, such
                                as 90s or 2h45m.'
                              x-kubernetes-int-or-string: true
                              maxLength: 64
                              x-kubernetes-validations:
                              - rule: "type(self) == int ? false : (self == '' || self.matches('^[+-]?(0|([0-9.]+([nu\xB5\
                                  \u03BCm]?s|m|h))+)$') && duration(self) > duration('0s'))"
                                message: 'must be a duration above zero. Write it like 90s, 1.5h or 2h45m.
                                  There is no unit for days: a day is 24h and a week 168h.'
                          required:
                          - count
                          x-kubernetes-preserve-unknown-fields: true
                          x-kubernetes-validations:
                          - rule: 'size(dyn(self)) == (has(dyn(self).count) ? 1 : 0) + (has(dyn(self).per)
                              ? 1 : 0)'
                            message: has a key that is not known. Use only count, per.
                          - rule: '!has(self.per) || !has(self.count) || type(self.per) == int || self.per
                              == '''' || duration(self.per).getSeconds() <= int(self.count) * 3600'
                            message: is less than one an hour. Raise the rate, or use a schedule.
                        priority:
                          description: 'From 1, which goes first, to 5. Default: that of the activity''s
                            workflow. Type: integer, with or without quotes.'
                          x-kubernetes-int-or-string: true
                          maxLength: 64
                          x-kubernetes-validations:
                          - rule: 'type(self) == int ? self >= 1 && self <= 5 : (self == '''' || int(self)
                              >= 1 && int(self) <= 5)'
                            message: is not a priority. Write 1, which goes first, to 5.
                      required:
                      - name
                      x-kubernetes-preserve-unknown-fields: true
                      x-kubernetes-validations:
                      - rule: 'size(dyn(self)) == (has(dyn(self).name) ? 1 : 0) + (has(dyn(self).timeout)
                          ? 1 : 0) + (has(dyn(self).maxDeliveries) ? 1 : 0) + (has(dyn(self).onMissing)
                          ? 1 : 0) + (has(dyn(self).rateLimit) ? 1 : 0) + (has(dyn(self).priority) ? 1
                          : 0)'
                        message: has a key that is not known. Use only name, timeout, maxDeliveries, onMissing,
                          rateLimit, priority.
                  workflowPolicies:
                    description: Limits and more, by workflow name. For each field, the first match that
                      sets it counts.
                    type: array
                    maxItems: 1000
                    items:
                      type: object
                      properties:
                        name:
                          description: A case-sensitive glob for the workflow's name, such as order* or
                            *.
                          type: string
                          minLength: 1
                        priority:
                          description: 'From 1, which goes first, to 5. Default: that of the workflow''s
                            parent, or else 3. Type: integer, with or without quotes.'
                          x-kubernetes-int-or-string: true
                          maxLength: 64
                          x-kubernetes-validations:
                          - rule: 'type(self) == int ? self >= 1 && self <= 5 : (self == '''' || int(self)
                              >= 1 && int(self) <= 5)'
                            message: is not a priority. Write 1, which goes first, to 5.
                        rateLimit:
                          description: How often the matching workflows, together, may have their first
                            turn.
                          type: object
                          properties:
                            count:
                              description: 'How many hand-overs each period allows. Type: integer, with
                                or without quotes.'
                              x-kubernetes-int-or-string: true
                              maxLength: 64
                              x-kubernetes-validations:
                              - rule: 'type(self) == int ? self > 0 && self < 2147483648 : (self == ''''
                                  || int(self) > 0 && int(self) < 2147483648)'
                                message: must be a whole number above zero and under 2147483648. Write
                                  plain digits, as in 10.
                            per:
                              description: 'The length of the period. Default: 1s. Type: duration, such
                                as 90s or 2h45m.'
                              x-kubernetes-int-or-string: true
                              maxLength: 64
                              x-kubernetes-validations:
                              - rule: "type(self) == int ? false : (self == '' || self.matches('^[+-]?(0|([0-9.]+([nu\xB5\
                                  \u03BCm]?s|m|h))+)$') && duration(self) > duration('0s'))"
                                message: 'must be a duration above zero. Write it like 90s, 1.5h or 2h45m.
                                  There is no unit for days: a day is 24h and a week 168h.'
                          required:
                          - count
                          x-kubernetes-preserve-unknown-fields: true
                          x-kubernetes-validations:
                          - rule: 'size(dyn(self)) == (has(dyn(self).count) ? 1 : 0) + (has(dyn(self).per)
                              ? 1 : 0)'
                            message: has a key that is not known. Use only count, per.
                          - rule: '!has(self.per) || !has(self.count) || type(self.per) == int || self.per
                              == '''' || duration(self.per).getSeconds() <= int(self.count) * 3600'
                            message: is less than one an hour. Raise the rate, or use a schedule.
                        maxRunning:
                          description: 'How many of the matching workflows may be started and unfinished.
                            The rest stay PENDING. Type: integer, with or without quotes.'
                          x-kubernetes-int-or-string: true
                          maxLength: 64
                          x-kubernetes-validations:
                          - rule: 'type(self) == int ? self > 0 && self < 2147483648 : (self == '''' ||
                              int(self) > 0 && int(self) < 2147483648)'
                            message: must be a whole number above zero and under 2147483648. Write plain
                              digits, as in 10.
                        idReuse:
                          description: 'Whether a start may reuse the ID of a finished instance: allow,
                            the default, or reject.'
                          type: string
                          maxLength: 64
                          x-kubernetes-validations:
                          - rule: self.lowerAscii() in ['', 'allow', 'reject']
                            message: is not a known choice. Write allow or reject.
                        timeout:
                          description: 'How long after its first start the workflow is terminated. There
                            is no limit by default. Type: duration, such as 90s or 2h45m.'
                          x-kubernetes-int-or-string: true
                          maxLength: 64
                          x-kubernetes-validations:
                          - rule: "type(self) == int ? false : (self == '' || self.matches('^[+-]?(0|([0-9.]+([nu\xB5\
                              \u03BCm]?s|m|h))+)$') && duration(self) > duration('0s'))"
                            message: 'must be a duration above zero. Write it like 90s, 1.5h or 2h45m.
                              There is no unit for days: a day is 24h and a week 168h.'
                        retention:
                          description: When these instances are purged. A status that it leaves out follows
                            stateRetentionPolicy.
                          type: object
                          properties:
                            anyTerminal:
                              description: 'For a completed, failed or terminated instance that has no
                                value of its own. Type: duration, such as 90s or 2h45m.'
                              x-kubernetes-int-or-string: true
                              maxLength: 64
                              x-kubernetes-validations:
                              - rule: "type(self) == int ? self == 0 : (self == '' || self.matches('^[+-]?(0|([0-9.]+([nu\xB5\
                                  \u03BCm]?s|m|h))+)$') && duration(self) >= duration('0s'))"
                                message: 'must be a duration of 0s or more. Write it like 90s, 1.5h or
                                  2h45m. There is no unit for days: a day is 24h and a week 168h.'
                            completed:
                              description: 'For a completed instance. Type: duration, such as 90s or 2h45m.'
                              x-kubernetes-int-or-string: true
                              maxLength: 64
                              x-kubernetes-validations:
                              - rule: "type(self) == int ? self == 0 : (self == '' || self.matches('^[+-]?(0|([0-9.]+([nu\xB5\
                                  \u03BCm]?s|m|h))+)$') && duration(self) >= duration('0s'))"
                                message: 'must be a duration of 0s or more. Write it like 90s, 1.5h or
                                  2h45m. There is no unit for days: a day is 24h and a week 168h.'
                            failed:
                              description: 'For a failed instance. Type: duration, such as 90s or 2h45m.'
                              x-kubernetes-int-or-string: true
                              maxLength: 64
                              x-kubernetes-validations:
                              - rule: "type(self) == int ? self == 0 : (self == '' || self.matches('^[+-]?(0|([0-9.]+([nu\xB5\
                                  \u03BCm]?s|m|h))+)$') && duration(self) >= duration('0s'))"
                                message: 'must be a duration of 0s or more. Write it like 90s, 1.5h or
                                  2h45m. There is no unit for days: a day is 24h and a week 168h.'
                            terminated:
                              description: 'For a terminated instance. Type: duration, such as 90s or
                                2h45m.'
                              x-kubernetes-int-or-string: true
                              maxLength: 64
                              x-kubernetes-validations:
                              - rule: "type(self) == int ? self == 0 : (self == '' || self.matches('^[+-]?(0|([0-9.]+([nu\xB5\
                                  \u03BCm]?s|m|h))+)$') && duration(self) >= duration('0s'))"
                                message: 'must be a duration of 0s or more. Write it like 90s, 1.5h or
                                  2h45m. There is no unit for days: a day is 24h and a week 168h.'
                            stalled:
                              description: 'For a stalled instance, which anyTerminal does not cover.
                                Type: duration, such as 90s or 2h45m.'
                              x-kubernetes-int-or-string: true
                              maxLength: 64
                              x-kubernetes-validations:
                              - rule: "type(self) == int ? self == 0 : (self == '' || self.matches('^[+-]?(0|([0-9.]+([nu\xB5\
                                  \u03BCm]?s|m|h))+)$') && duration(self) >= duration('0s'))"
                                message: 'must be a duration of 0s or more. Write it like 90s, 1.5h or
                                  2h45m. There is no unit for days: a day is 24h and a week 168h.'
                          x-kubernetes-preserve-unknown-fields: true
                          x-kubernetes-validations:
                          - rule: 'size(dyn(self)) == (has(dyn(self).anyTerminal) ? 1 : 0) + (has(dyn(self).completed)
                              ? 1 : 0) + (has(dyn(self).failed) ? 1 : 0) + (has(dyn(self).terminated)
                              ? 1 : 0) + (has(dyn(self).stalled) ? 1 : 0)'
                            message: has a key that is not known. Use only anyTerminal, completed, failed,
                              terminated, stalled.
                      required:
                      - name
                      x-kubernetes-preserve-unknown-fields: true
                      x-kubernetes-validations:
                      - rule: 'size(dyn(self)) == (has(dyn(self).name) ? 1 : 0) + (has(dyn(self).priority)
                          ? 1 : 0) + (has(dyn(self).rateLimit) ? 1 : 0) + (has(dyn(self).maxRunning) ?
                          1 : 0) + (has(dyn(self).idReuse) ? 1 : 0) + (has(dyn(self).timeout) ? 1 : 0)
                          + (has(dyn(self).retention) ? 1 : 0)'
                        message: has a key that is not known. Use only name, priority, rateLimit, maxRunning,
                          idReuse, timeout, retention.
                  activitiesPerWorker:
                    description: 'Activities sent to a worker at once under a timeout or a priority. Default:
                      by its SDK. Type: integer, with or without quotes.'
                    x-kubernetes-int-or-string: true
                    maxLength: 64
                    x-kubernetes-validations:
                    - rule: 'type(self) == int ? self > 0 && self < 2147483648 : (self == '''' || int(self)
                        > 0 && int(self) < 2147483648)'
                      message: must be a whole number above zero and under 2147483648. Write plain digits,
                        as in 10.
                  stateRetentionPolicy:
                    description: When instances that have ended are purged.
                    type: object
                    properties:
                      anyTerminal:
                        description: 'For a completed, failed or terminated instance that has no value
                          of its own. Type: duration, such as 90s or 2h45m.'
                        x-kubernetes-int-or-string: true
                        maxLength: 64
                        x-kubernetes-validations:
                        - rule: "type(self) == int ? self == 0 : (self == '' || self.matches('^[+-]?(0|([0-9.]+([nu\xB5\
                            \u03BCm]?s|m|h))+)$') && duration(self) >= duration('0s'))"
                          message: 'must be a duration of 0s or more. Write it like 90s, 1.5h or 2h45m.
                            There is no unit for days: a day is 24h and a week 168h.'
                      completed:
                        description: 'For a completed instance. Type: duration, such as 90s or 2h45m.'
                        x-kubernetes-int-or-string: true
                        maxLength: 64
                        x-kubernetes-validations:
                        - rule: "type(self) == int ? self == 0 : (self == '' || self.matches('^[+-]?(0|([0-9.]+([nu\xB5\
                            \u03BCm]?s|m|h))+)$') && duration(self) >= duration('0s'))"
                          message: 'must be a duration of 0s or more. Write it like 90s, 1.5h or 2h45m.
                            There is no unit for days: a day is 24h and a week 168h.'
                      failed:
                        description: 'For a failed instance. Type: duration, such as 90s or 2h45m.'
                        x-kubernetes-int-or-string: true
                        maxLength: 64
                        x-kubernetes-validations:
                        - rule: "type(self) == int ? self == 0 : (self == '' || self.matches('^[+-]?(0|([0-9.]+([nu\xB5\
                            \u03BCm]?s|m|h))+)$') && duration(self) >= duration('0s'))"
                          message: 'must be a duration of 0s or more. Write it like 90s, 1.5h or 2h45m.
                            There is no unit for days: a day is 24h and a week 168h.'
                      terminated:
                        description: 'For a terminated instance. Type: duration, such as 90s or 2h45m.'
                        x-kubernetes-int-or-string: true
                        maxLength: 64
                        x-kubernetes-validations:
                        - rule: "type(self) == int ? self == 0 : (self == '' || self.matches('^[+-]?(0|([0-9.]+([nu\xB5\
                            \u03BCm]?s|m|h))+)$') && duration(self) >= duration('0s'))"
                          message: 'must be a duration of 0s or more. Write it like 90s, 1.5h or 2h45m.
                            There is no unit for days: a day is 24h and a week 168h.'
                      stalled:
                        description: 'For a stalled instance, which anyTerminal does not cover. Type:
                          duration, such as 90s or 2h45m.'
                        x-kubernetes-int-or-string: true
                        maxLength: 64
                        x-kubernetes-validations:
                        - rule: "type(self) == int ? self == 0 : (self == '' || self.matches('^[+-]?(0|([0-9.]+([nu\xB5\
                            \u03BCm]?s|m|h))+)$') && duration(self) >= duration('0s'))"
                          message: 'must be a duration of 0s or more. Write it like 90s, 1.5h or 2h45m.
                            There is no unit for days: a day is 24h and a week 168h.'
                    x-kubernetes-preserve-unknown-fields: true
                    x-kubernetes-validations:
                    - rule: 'size(dyn(self)) == (has(dyn(self).anyTerminal) ? 1 : 0) + (has(dyn(self).completed)
                        ? 1 : 0) + (has(dyn(self).failed) ? 1 : 0) + (has(dyn(self).terminated) ? 1 :
                        0) + (has(dyn(self).stalled) ? 1 : 0)'
                      message: has a key that is not known. Use only anyTerminal, completed, failed, terminated,
                        stalled.
                  historySize:
                    description: When a growing history is signalled.
                    type: object
                    properties:
                      suggestRatio:
                        description: Where continue-as-new is suggested to the workflow.
                        type: number
                        x-kubernetes-validations:
                        - rule: self > 0.0 && self <= 1.0
                          message: must be above 0 and at most 1. Write it like 0.5.
                      warnRatio:
                        description: Where a warning is logged.
                        type: number
                        x-kubernetes-validations:
                        - rule: self > 0.0 && self <= 1.0
                          message: must be above 0 and at most 1. Write it like 0.8.
                    x-kubernetes-preserve-unknown-fields: true
                    x-kubernetes-validations:
                    - rule: 'size(dyn(self)) == (has(dyn(self).suggestRatio) ? 1 : 0) + (has(dyn(self).warnRatio)
                        ? 1 : 0)'
                      message: has a key that is not known. Use only suggestRatio, warnRatio.
                    - rule: '(has(self.suggestRatio) ? self.suggestRatio : 0.5) <= (has(self.warnRatio)
                        ? self.warnRatio : 0.8)'
                      message: suggestRatio (0.5 if unset) is above warnRatio (0.8 if unset). Lower the
                        first or raise the second.
                  payloadOffload:
                    description: Where large payloads go while WorkflowPayloadOffload is enabled.
                    type: object
                    properties:
                      component:
                        description: The name of the state or binding Component that holds the payloads.
                        type: string
                      threshold:
                        description: 'Payloads of this size or more are offloaded. Type: size, such as
                          1024 or 256Ki.'
                        x-kubernetes-int-or-string: true
                        maxLength: 64
                        x-kubernetes-validations:
                        - rule: 'type(self) == int ? self >= 1024 : (self == '''' || self.matches(''^[+]?[0-9.]+([kMGTPE]|[KMGTPE]i|[eE][+]?[0-9])?$'')
                            && !quantity(self).isLessThan(quantity(''1024'')))'
                          message: must be a size of 1Ki or more. Write bytes, or a number followed by
                            Ki, Mi, Gi, k, M or G, as in 256Ki.
                      keyPrefix:
                        description: Starts every key. Nothing else may write under it.
                        type: string
                        maxLength: 100
                        x-kubernetes-validations:
                        - rule: self == '' || (self.matches('^[A-Za-z0-9_.-]+(/[A-Za-z0-9_.-]+)*$') &&
                            !self.matches('(^|/)[.][.]?(/|$)'))
                          message: cannot start a key. Write ASCII letters, digits, '-', '_' and '.',
                            with single slashes between segments, none of which is '.' or '..'.
                      acknowledgeUnencrypted:
                        description: 'Allows unencrypted payloads although the state store is encrypted.
                          Type: boolean, with or without quotes.'
                        x-kubernetes-preserve-unknown-fields: true
                        enum:
                        - true
                        - false
                        - 'true'
                        - 'false'
                      crypto:
                        description: Encrypts payloads before they are offloaded.
                        type: object
                        properties:
                          component:
                            description: The name of a crypto Component.
                            type: string
                          keyName:
                            description: The name of a key in that Component.
                            type: string
                        required:
                        - component
                        - keyName
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - rule: 'size(dyn(self)) == (has(dyn(self).component) ? 1 : 0) + (has(dyn(self).keyName)
                            ? 1 : 0)'
                          message: has a key that is not known. Use only component, keyName.
                      maxDispatchSize:
                        description: 'The most that is sent to a worker at once, with payloads restored.
                          Type: size, such as 1024 or 256Ki.'
                        x-kubernetes-int-or-string: true
                        maxLength: 64
                        x-kubernetes-validations:
                        - rule: 'type(self) == int ? self > 0 : (self == '''' || self.matches(''^[+]?[0-9.]+([kMGTPE]|[KMGTPE]i|[eE][+]?[0-9])?$'')
                            && quantity(self).isGreaterThan(quantity(''0'')))'
                          message: must be a size above zero. Write bytes, or a number followed by Ki,
                            Mi, Gi, k, M or G, as in 256Ki.
                      sweeper:
                        description: Deletes payloads that were left behind.
                        type: object
                        properties:
                          enabled:
                            description: 'Whether the sweeper runs. It does unless this is false. Type:
                              boolean, with or without quotes.'
                            x-kubernetes-preserve-unknown-fields: true
                            enum:
                            - true
                            - false
                            - 'true'
                            - 'false'
                          interval:
                            description: 'The time between sweeps. Type: duration, such as 90s or 2h45m.'
                            x-kubernetes-int-or-string: true
                            maxLength: 64
                            x-kubernetes-validations:
                            - rule: "type(self) == int ? false : (self == '' || self.matches('^[+-]?(0|([0-9.]+([nu\xB5\
                                \u03BCm]?s|m|h))+)$') && duration(self) > duration('0s'))"
                              message: 'must be a duration above zero. Write it like 90s, 1.5h or 2h45m.
                                There is no unit for days: a day is 24h and a week 168h.'
                          gracePeriod:
                            description: 'How old a payload must be before a sweep may delete it. Type:
                              duration, such as 90s or 2h45m.'
                            x-kubernetes-int-or-string: true
                            maxLength: 64
                            x-kubernetes-validations:
                            - rule: "type(self) == int ? false : (self == '' || self.matches('^[+-]?(0|([0-9.]+([nu\xB5\
                                \u03BCm]?s|m|h))+)$') && duration(self) > duration('0s'))"
                              message: 'must be a duration above zero. Write it like 90s, 1.5h or 2h45m.
                                There is no unit for days: a day is 24h and a week 168h.'
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - rule: 'size(dyn(self)) == (has(dyn(self).enabled) ? 1 : 0) + (has(dyn(self).interval)
                            ? 1 : 0) + (has(dyn(self).gracePeriod) ? 1 : 0)'
                          message: has a key that is not known. Use only enabled, interval, gracePeriod.
                    x-kubernetes-preserve-unknown-fields: true
                    x-kubernetes-validations:
                    - rule: 'size(dyn(self)) == (has(dyn(self).component) ? 1 : 0) + (has(dyn(self).threshold)
                        ? 1 : 0) + (has(dyn(self).keyPrefix) ? 1 : 0) + (has(dyn(self).acknowledgeUnencrypted)
                        ? 1 : 0) + (has(dyn(self).crypto) ? 1 : 0) + (has(dyn(self).maxDispatchSize) ?
                        1 : 0) + (has(dyn(self).sweeper) ? 1 : 0)'
                      message: has a key that is not known. Use only component, threshold, keyPrefix,
                        acknowledgeUnencrypted, crypto, maxDispatchSize, sweeper.
                  allowUnsignedState:
                    description: 'Accept unsigned state while WorkflowHistorySigning is being turned on
                      or off. Type: boolean, with or without quotes.'
                    x-kubernetes-preserve-unknown-fields: true
                    enum:
                    - true
                    - false
                    - 'true'
                    - 'false'
                  activityDispatchMode:
                    description: Legal in Dapr. Perdure does not use it.
                    x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - rule: 'size(dyn(self)) == (has(dyn(self).maxConcurrentWorkflowInvocations) ? 1 : 0)
                    + (has(dyn(self).maxConcurrentActivityInvocations) ? 1 : 0) + (has(dyn(self).globalMaxConcurrentWorkflowInvocations)
                    ? 1 : 0) + (has(dyn(self).globalMaxConcurrentActivityInvocations) ? 1 : 0) + (has(dyn(self).workflowConcurrencyLimits)
                    ? 1 : 0) + (has(dyn(self).activityConcurrencyLimits) ? 1 : 0) + (has(dyn(self).onReplayError)
                    ? 1 : 0) + (has(dyn(self).activityPolicies) ? 1 : 0) + (has(dyn(self).workflowPolicies)
                    ? 1 : 0) + (has(dyn(self).activitiesPerWorker) ? 1 : 0) + (has(dyn(self).stateRetentionPolicy)
                    ? 1 : 0) + (has(dyn(self).historySize) ? 1 : 0) + (has(dyn(self).payloadOffload) ?
                    1 : 0) + (has(dyn(self).allowUnsignedState) ? 1 : 0) + (has(dyn(self).activityDispatchMode)
                    ? 1 : 0)'
                  message: has a key that is not known. Use only maxConcurrentWorkflowInvocations, maxConcurrentActivityInvocations,
                    globalMaxConcurrentWorkflowInvocations, globalMaxConcurrentActivityInvocations, workflowConcurrencyLimits,
                    activityConcurrencyLimits, onReplayError, activityPolicies, workflowPolicies, activitiesPerWorker,
                    stateRetentionPolicy, historySize, payloadOffload, allowUnsignedState.
              metrics:
                description: What the metrics port publishes.
                type: object
                properties:
                  enabled:
                    description: 'Whether metrics are published. The default is true. Type: boolean, with
                      or without quotes.'
                    x-kubernetes-preserve-unknown-fields: true
                    enum:
                    - true
                    - false
                    - 'true'
                    - 'false'
                  latencyDistributionBuckets:
                    description: Upper bounds in milliseconds for the latency histograms. Empty means
                      the default.
                    type: array
                    maxItems: 1000
                    items:
                      type: number
                  workflow:
                    description: Separate buckets for execution latency.
                    type: object
                    properties:
                      latencyDistributionBuckets:
                        description: Upper bounds, in latencyDistributionUnits. Empty means the shared
                          buckets.
                        type: array
                        maxItems: 1000
                        items:
                          type: number
                      latencyDistributionUnits:
                        description: 'The duration that each of these buckets is multiplied by. The default
                          is 1ms. Type: duration, such as 90s or 2h45m.'
                        x-kubernetes-int-or-string: true
                        maxLength: 64
                        x-kubernetes-validations:
                        - rule: "type(self) == int ? self == 0 : (self == '' || self.matches('^[+-]?(0|([0-9.]+([nu\xB5\
                            \u03BCm]?s|m|h))+)$'))"
                          message: 'must be a duration. Write it like 90s, 1.5h or 2h45m. There is no
                            unit for days: a day is 24h and a week 168h.'
                    x-kubernetes-preserve-unknown-fields: true
                  rules:
                    description: Rewrites of label values.
                    type: array
                    maxItems: 1000
                    items:
                      type: object
                      properties:
                        name:
                          description: The metric's name.
                          type: string
                        labels:
                          description: The labels to rewrite.
                          type: array
                          maxItems: 1000
                          items:
                            type: object
                            properties:
                              name:
                                description: The label's name.
                                type: string
                              regex:
                                description: Maps each replacement to the pattern that it replaces.
                                type: object
                                additionalProperties:
                                  type: string
                            required:
                            - name
                            x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      x-kubernetes-preserve-unknown-fields: true
                  http:
                    description: Legal in Dapr. Perdure does not use it.
                    x-kubernetes-preserve-unknown-fields: true
                  recordErrorCodes:
                    description: Legal in Dapr. Perdure does not use it.
                    x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-preserve-unknown-fields: true
              metric:
                description: The older spelling of metrics, which wins field by field.
                type: object
                properties:
                  enabled:
                    description: 'Whether metrics are published. The default is true. Type: boolean, with
                      or without quotes.'
                    x-kubernetes-preserve-unknown-fields: true
                    enum:
                    - true
                    - false
                    - 'true'
                    - 'false'
                  latencyDistributionBuckets:
                    description: Upper bounds in milliseconds for the latency histograms. Empty means
                      the default.
                    type: array
                    maxItems: 1000
                    items:
                      type: number
                  workflow:
                    description: Separate buckets for execution latency.
                    type: object
                    properties:
                      latencyDistributionBuckets:
                        description: Upper bounds, in latencyDistributionUnits. Empty means the shared
                          buckets.
                        type: array
                        maxItems: 1000
                        items:
                          type: number
                      latencyDistributionUnits:
                        description: 'The duration that each of these buckets is multiplied by. The default
                          is 1ms. Type: duration, such as 90s or 2h45m.'
                        x-kubernetes-int-or-string: true
                        maxLength: 64
                        x-kubernetes-validations:
                        - rule: "type(self) == int ? self == 0 : (self == '' || self.matches('^[+-]?(0|([0-9.]+([nu\xB5\
                            \u03BCm]?s|m|h))+)$'))"
                          message: 'must be a duration. Write it like 90s, 1.5h or 2h45m. There is no
                            unit for days: a day is 24h and a week 168h.'
                    x-kubernetes-preserve-unknown-fields: true
                  rules:
                    description: Rewrites of label values.
                    type: array
                    maxItems: 1000
                    items:
                      type: object
                      properties:
                        name:
                          description: The metric's name.
                          type: string
                        labels:
                          description: The labels to rewrite.
                          type: array
                          maxItems: 1000
                          items:
                            type: object
                            properties:
                              name:
                                description: The label's name.
                                type: string
                              regex:
                                description: Maps each replacement to the pattern that it replaces.
                                type: object
                                additionalProperties:
                                  type: string
                            required:
                            - name
                            x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      x-kubernetes-preserve-unknown-fields: true
                  http:
                    description: Legal in Dapr. Perdure does not use it.
                    x-kubernetes-preserve-unknown-fields: true
                  recordErrorCodes:
                    description: Legal in Dapr. Perdure does not use it.
                    x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-preserve-unknown-fields: true
              tracing:
                description: Where traces go, and how many.
                type: object
                properties:
                  samplingRate:
                    description: The share of new traces to record, from "0" (tracing is off) to "1".
                    x-kubernetes-preserve-unknown-fields: true
                  stdout:
                    description: 'Whether to print each span, as a line of JSON. Type: boolean, with or
                      without quotes.'
                    x-kubernetes-preserve-unknown-fields: true
                    enum:
                    - true
                    - false
                    - 'true'
                    - 'false'
                  zipkin:
                    description: A Zipkin collector.
                    type: object
                    properties:
                      endpointAddress:
                        description: A URL such as http://zipkin:9411/api/v2/spans.
                        type: string
                    x-kubernetes-preserve-unknown-fields: true
                  otel:
                    description: An OTLP collector.
                    type: object
                    properties:
                      endpointAddress:
                        description: HOST:PORT, or a URL. Empty means that the OTEL_EXPORTER_OTLP variables
                          give it.
                        type: string
                      protocol:
                        description: grpc or http. The default is grpc.
                        type: string
                        maxLength: 64
                        x-kubernetes-validations:
                        - rule: self.lowerAscii() in ['', 'grpc', 'http']
                          message: is not a known choice. Write grpc or http.
                      isSecure:
                        description: 'Whether to use TLS. The default is true, unless the address begins
                          with http://. Type: boolean, with or without quotes.'
                        x-kubernetes-preserve-unknown-fields: true
                        enum:
                        - true
                        - false
                        - 'true'
                        - 'false'
                      timeout:
                        description: 'For one export, retries included. The default is 10s. Type: duration,
                          such as 90s or 2h45m.'
                        x-kubernetes-int-or-string: true
                        maxLength: 64
                        x-kubernetes-validations:
                        - rule: "type(self) == int ? self == 0 : (self == '' || self.matches('^[+-]?(0|([0-9.]+([nu\xB5\
                            \u03BCm]?s|m|h))+)$') && duration(self) >= duration('0s'))"
                          message: 'must be a duration of 0s or more. Write it like 90s, 1.5h or 2h45m.
                            There is no unit for days: a day is 24h and a week 168h.'
                      headers:
                        description: Sent with each export.
                        type: array
                        maxItems: 1000
                        items:
                          type: object
                          properties:
                            name:
                              description: The header's name.
                              type: string
                            value:
                              description: Its value.
                              x-kubernetes-preserve-unknown-fields: true
                            envRef:
                              description: Takes the value from this environment variable of the sidecar,
                                if there is no value.
                              type: string
                            secretKeyRef:
                              description: Refused. Use envRef, with the annotation dapr.io/env-from-secret.
                              type: object
                              properties:
                                name:
                                  description: The secret's name.
                                  type: string
                                key:
                                  description: The key within the secret. The default is the secret's
                                    name.
                                  type: string
                              required:
                              - name
                              x-kubernetes-preserve-unknown-fields: true
                              x-kubernetes-validations:
                              - rule: 'size(dyn(self)) == (has(dyn(self).name) ? 1 : 0) + (has(dyn(self).key)
                                  ? 1 : 0)'
                                message: has a key that is not known. Use only name, key.
                          required:
                          - name
                          x-kubernetes-preserve-unknown-fields: true
                          x-kubernetes-validations:
                          - rule: 'size(dyn(self)) == (has(dyn(self).name) ? 1 : 0) + (has(dyn(self).value)
                              ? 1 : 0) + (has(dyn(self).envRef) ? 1 : 0) + (has(dyn(self).secretKeyRef)
                              ? 1 : 0)'
                            message: has a key that is not known. Use only name, value, envRef, secretKeyRef.
                    x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-preserve-unknown-fields: true
              api:
                description: Which of the Dapr APIs the app may call.
                type: object
                properties:
                  allowed:
                    description: If a protocol has rules here, it serves only those APIs.
                    type: array
                    maxItems: 1000
                    items:
                      type: object
                      properties:
                        name:
                          description: The API, such as workflows or metadata.
                          type: string
                        version:
                          description: 'Such as v1, v1alpha1 or v1beta1; or as in a URL: v1.0, v1.0-alpha1,
                            v1.0-beta1.'
                          type: string
                        protocol:
                          description: http or grpc.
                          type: string
                          maxLength: 64
                          x-kubernetes-validations:
                          - rule: self.lowerAscii() in ['', 'http', 'grpc']
                            message: is not a known choice. Write http or grpc.
                      required:
                      - name
                      - version
                      - protocol
                      x-kubernetes-preserve-unknown-fields: true
                  denied:
                    description: APIs that are not served, even if allowed.
                    type: array
                    maxItems: 1000
                    items:
                      type: object
                      properties:
                        name:
                          description: The API, such as workflows or metadata.
                          type: string
                        version:
                          description: 'Such as v1, v1alpha1 or v1beta1; or as in a URL: v1.0, v1.0-alpha1,
                            v1.0-beta1.'
                          type: string
                        protocol:
                          description: http or grpc.
                          type: string
                          maxLength: 64
                          x-kubernetes-validations:
                          - rule: self.lowerAscii() in ['', 'http', 'grpc']
                            message: is not a known choice. Write http or grpc.
                      required:
                      - name
                      - version
                      - protocol
                      x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - rule: 'size(dyn(self)) == (has(dyn(self).allowed) ? 1 : 0) + (has(dyn(self).denied)
                    ? 1 : 0)'
                  message: has a key that is not known. Use only allowed, denied.
              secrets:
                description: Which secrets the sidecar may read.
                type: object
                properties:
                  scopes:
                    description: At most one for each secret store.
                    type: array
                    maxItems: 1000
                    items:
                      type: object
                      properties:
                        storeName:
                          description: The name of the secret store Component.
                          type: string
                        defaultAccess:
                          description: For a secret that neither list names.
                          type: string
                          maxLength: 64
                          x-kubernetes-validations:
                          - rule: self.lowerAscii() in ['', 'allow', 'deny']
                            message: is not a known choice. Write allow or deny.
                        allowedSecrets:
                          description: If not empty, only these may be read.
                          type: array
                          maxItems: 1000
                          items:
                            type: string
                        deniedSecrets:
                          description: These may not be read, unless allowedSecrets names them.
                          type: array
                          maxItems: 1000
                          items:
                            type: string
                      required:
                      - storeName
                      x-kubernetes-preserve-unknown-fields: true
                      x-kubernetes-validations:
                      - rule: 'size(dyn(self)) == (has(dyn(self).storeName) ? 1 : 0) + (has(dyn(self).defaultAccess)
                          ? 1 : 0) + (has(dyn(self).allowedSecrets) ? 1 : 0) + (has(dyn(self).deniedSecrets)
                          ? 1 : 0)'
                        message: has a key that is not known. Use only storeName, defaultAccess, allowedSecrets,
                          deniedSecrets.
                x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - rule: 'size(dyn(self)) == (has(dyn(self).scopes) ? 1 : 0)'
                  message: has a key that is not known. Use only scopes.
              components:
                description: Which types of Component the sidecar may load.
                type: object
                properties:
                  deny:
                    description: Types that may not be loaded, such as state.redis, or state.redis/v1
                      for one version.
                    type: array
                    maxItems: 1000
                    items:
                      type: string
                x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - rule: 'size(dyn(self)) == (has(dyn(self).deny) ? 1 : 0)'
                  message: has a key that is not known. Use only deny.
              mtls:
                description: Mutual TLS between sidecars. If enabled, a replica without certificates does
                  not start.
                type: object
                properties:
                  enabled:
                    description: 'Whether it is required. Type: boolean, with or without quotes.'
                    x-kubernetes-preserve-unknown-fields: true
                    enum:
                    - true
                    - false
                    - 'true'
                    - 'false'
                  workloadCertTTL:
                    description: Legal in Dapr. Perdure does not use it.
                    x-kubernetes-preserve-unknown-fields: true
                  allowedClockSkew:
                    description: Legal in Dapr. Perdure does not use it.
                    x-kubernetes-preserve-unknown-fields: true
                  sentryAddress:
                    description: Legal in Dapr. Perdure does not use it.
                    x-kubernetes-preserve-unknown-fields: true
                  controlPlaneTrustDomain:
                    description: Legal in Dapr. Perdure does not use it.
                    x-kubernetes-preserve-unknown-fields: true
                  tokenValidators:
                    description: Legal in Dapr. Perdure does not use it.
                    x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-preserve-unknown-fields: true
              httpPipeline:
                description: Middleware for the HTTP API. A sidecar refuses to start if there is any.
                type: object
                properties:
                  handlers:
                    description: The middleware, outermost first.
                    type: array
                    maxItems: 1000
                    items:
                      type: object
                      properties:
                        name:
                          description: The name of a middleware Component.
                          type: string
                        type:
                          description: That Component's type.
                          type: string
                        version:
                          description: Legal in Dapr. Perdure does not use it.
                          x-kubernetes-preserve-unknown-fields: true
                        selector:
                          description: Legal in Dapr. Perdure does not use it.
                          x-kubernetes-preserve-unknown-fields: true
                      x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-preserve-unknown-fields: true
              accessControl:
                description: Legal in Dapr. Perdure does not use it.
                x-kubernetes-preserve-unknown-fields: true
              appHttpPipeline:
                description: Legal in Dapr. Perdure does not use it.
                x-kubernetes-preserve-unknown-fields: true
              nameResolution:
                description: Legal in Dapr. Perdure does not use it.
                x-kubernetes-preserve-unknown-fields: true
              logging:
                description: Legal in Dapr. Perdure does not use it.
                x-kubernetes-preserve-unknown-fields: true
              wasm:
                description: Legal in Dapr. Perdure does not use it.
                x-kubernetes-preserve-unknown-fields: true
            x-kubernetes-preserve-unknown-fields: true
          metadata:
            type: object
          status:
            description: The settings that are in effect, as the operator reports them.
            type: object
            properties:
              observedGeneration:
                description: The generation that the operator last checked.
                type: integer
              conditions:
                description: Accepted, ReferencesResolved, SidecarsCurrent and, only if false, SidecarsInjected.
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
                description: Why a sidecar would refuse this generation.
                type: array
                items:
                  type: string
              warnings:
                description: What is accepted, but may not do what was meant.
                type: array
                items:
                  type: string
              unresolvedReferences:
                description: Components that are named here and cannot be used.
                type: array
                items:
                  type: string
              fastPath:
                description: Whether running sidecars use the fast path or, if none runs, whether one
                  would.
                type: object
                properties:
                  state:
                    description: On, Off or Mixed.
                    type: string
                  reason:
                    type: string
                  message:
                    type: string
              limits:
                description: The concurrency limits in effect.
                type: array
                items:
                  type: object
                  properties:
                    kind:
                      description: workflow or activity.
                      type: string
                    name:
                      description: Absent if the limit covers every name.
                      type: string
                    scope:
                      description: app, for all of an app's replicas together, or sidecar, for each.
                      type: string
                    configured:
                      type: integer
                    shares:
                      description: How many schedulers the limit is divided among.
                      type: integer
                    share:
                      description: How many permits each of those schedulers grants.
                      type: integer
                    effective:
                      description: How many can execute at once, after the limit is divided.
                      type: integer
              policies:
                description: The policies by name, in the order of matching.
                type: array
                items:
                  type: object
                  properties:
                    kind:
                      description: workflow or activity.
                      type: string
                    name:
                      description: The entry's glob.
                      type: string
                    settings:
                      description: What the entry sets.
                      type: string
              retention:
                description: How long a finished instance is kept.
                type: object
                additionalProperties:
                  type: string
              sidecars:
                description: The sidecars that are connected to the operator and use this Configuration.
                type: object
                properties:
                  running:
                    type: integer
                  needRestart:
                    description: How many have an outdated feature gate or Component.
                    type: integer
                  podsToRestart:
                    description: The first few of the pods that need a restart.
                    type: array
                    items:
                      type: string
              podsWithoutSidecar:
                description: The first few pods that name this Configuration and lack a sidecar.
                type: array
                items:
                  type: string
              summary:
                description: Short forms for the columns of `kubectl get`.
                type: object
                properties:
                  limits:
                    type: string
                  retention:
                    type: string
              lastGood:
                description: The last accepted generation as JSON, for an operator that restarts.
                type: string
              reportedBy:
                description: The operator replica that wrote this.
                type: string
              operators:
                description: The sidecars that each operator replica serves.
                type: object
                additionalProperties:
                  type: array
                  items:
                    type: object
                    properties:
                      gates:
                        description: The feature gates that these sidecars started with.
                        type: array
                        items:
                          type: string
                      componentsChanged:
                        description: Whether they need a restart for a changed Component.
                        type: boolean
                      pods:
                        description: The names of their pods.
                        type: array
                        items:
                          type: string
                      unlisted:
                        description: How many more pods there are than are named.
                        type: integer
