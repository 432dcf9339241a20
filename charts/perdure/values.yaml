# The one image that the operator, the scheduler and the injected sidecars run.
image:
  # Required. Build it from the Dockerfile and push it where your nodes can pull it.
  repository: ""
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# For the control plane's pods, as `- name: SECRET`. A sidecar uses those of its own pod.
imagePullSecrets: []

# Turn this on in a cluster that runs Dapr. Perdure then leaves the CRDs to Dapr, and touches only
# the pods that are annotated `perdure.io/enabled: "true"`.
besideDapr: false

crds:
  # Install and upgrade the CRDs. With besideDapr, they never are.
  install: true

# Serve only the namespaces that match: a label selector, with `matchLabels` or `matchExpressions`.
# Empty means all of them.
namespaceSelector: {}

# The cluster's DNS domain. Choose it at install: etcd's volumes remember the members' names.
clusterDomain: cluster.local

# The control plane's logs. A sidecar's are set by its pod's annotations.
log:
  # debug, info, warn, error or fatal.
  level: info
  json: false

# Where the control plane's pods may run, as in a pod's spec.
nodeSelector: {}
tolerations: []
priorityClassName: ""

# Added to the control plane's pods.
podLabels: {}
podAnnotations: {}

# Laid over the security contexts of the control plane's pods and containers, which meet the
# restricted standard. A null removes a key, as OpenShift needs for runAsUser, runAsGroup and fsGroup.
podSecurityContext: {}
securityContext: {}

networkPolicy:
  # Allow only the connections that the control plane needs. Apps' pods get no policy.
  enabled: false
  # Who may scrape its metrics, as in a NetworkPolicy's `from`. Empty means anyone.
  metricsFrom: []

operator:
  # Annotated pods cannot be created while no replica is ready.
  replicas: 2
  # How long a sidecar's or the operator's certificate is valid, such as 24h or 90m. Each is renewed
  # half-way, so a sidecar outlasts an operator outage of a little under half this long.
  certificateLifetime: 24h
  # Inject the sidecar as a restartable init container, so that it starts before the app, stops
  # after it, and lets a Job finish. A pod can choose with `dapr.io/enable-native-sidecar`. In a pod
  # with a daprd, the sidecar is always the same kind of container as that.
  nativeSidecar: true
  # What each sidecar requests, such as {cpu: 100m, memory: 128Mi}. A pod's annotation overrides it,
  # and it is never more than the sidecar's limit. A pod that sets `spec.resources` does not get it.
  sidecarRequests: {}
  resources:
    requests: {cpu: 50m, memory: 128Mi}

scheduler:
  # 1 for a laptop, and 3 or 5 for production. A global limit is divided among them.
  replicas: 3
  # A sidecar knows only the schedulers that its pod was given. To add some, set this to the new
  # number, restart every pod that has a sidecar, and only then raise `replicas`.
  plannedReplicas: 0
  # Allow about 0.75 KB of memory for each pending timer or reminder in the cluster.
  resources:
    requests: {cpu: 50m, memory: 128Mi}

etcd:
  # 1 for a laptop, and 3 or 5 for production. Changing it means starting etcd afresh.
  replicas: 3
  # Version 3.4 or later, with `etcd` on its PATH. Begin the tag with the version, as in v3.6.4,
  # because the name of one flag depends on it.
  image:
    repository: quay.io/coreos/etcd
    tag: v3.5.21
    pullPolicy: IfNotPresent
  # Each member's volume. Kubernetes does not let an upgrade change these.
  storage:
    # Leave room for twice etcd's 2 GiB quota, which a defragmentation needs, and for its log.
    size: 8Gi
    # Empty means the cluster's default class.
    className: ""
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  # Use an etcd that you run, in place of the chart's. The scheduler compacts the whole of it, so
  # share it with nothing else, least of all Kubernetes.
  external:
    # HOST:PORT of each member.
    endpoints: []
    # A Secret in the release's namespace with ca.crt, tls.crt and tls.key, for mutual TLS.
    # Without it or a user, anyone who can reach that etcd can read and change every app's reminders.
    tlsSecret: ""
    # A Secret in the release's namespace with `username` and `password`, for an etcd that asks for
    # them. The user needs the role root, to compact and defragment.
    userSecret: ""
    # Its --quota-backend-bytes, for the alert that it is nearly full.
    quotaGiB: 2

# podMonitor and prometheusRule need the Prometheus Operator's CRDs.
monitoring:
  # Scrape the control plane, and the sidecars in every namespace.
  podMonitor: false
  # The alerts that docs/guides/production.md lists.
  prometheusRule: false
  # A ConfigMap labelled `grafana_dashboard: "1"`, for Grafana's dashboard sidecar to load.
  grafanaDashboard: false
  # Put on all three, for a Prometheus or a Grafana that selects them by label.
  labels: {}
