image:
  # Build it from deploy/docker/Dockerfile, and push it where the cluster can pull it.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# More than one needs server.store and caSecret.
replicas: 1

# The policy's text, without `server`. `--set-file policy=FILE` gives one.
# A change to it is reloaded, with no restart.
policy: |
  callers:
    app:
      password: ${file:/run/secrets/outpace/app-password}
  providers:
    example:
      base_url: https://api.example.com
      account: { header: Authorization }
      limits:
        second: { rate: 10, per: 1s }

# Keys of the policy's `server`, such as store, allow_from or cache_size. A change replaces the pods.
# The chart sets listen, admin, the two tokens, secret, state_dir, tls, ca and drain.
server: {}

# An existing Secret. Each of its keys is a file in /run/secrets/outpace.
# It needs admin-token, read-token and secret, and whatever the policy reads.
secret: outpace

# An existing TLS Secret with the CA. Without it, one node makes its own CA on its volume.
caSecret: ""

# An existing TLS Secret with a certificate for the Service. With it, both ports speak TLS.
tlsSecret: ""

# How long a pod that is to stop keeps taking calls, while the Service drops it.
stopDelaySeconds: 5
# How long its calls then get to end.
drainSeconds: 30

# The volume of a node without a store. It outlasts `helm uninstall`.
volume:
  size: 1Gi
  storageClass: ""

# For the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}

# The alerts, for the job that the serviceMonitor makes.
prometheusRule:
  enabled: false
  labels: {}

# The limit must leave room above server.cache_size, which is 256MiB by default.
resources:
  requests: { cpu: 250m, memory: 384Mi }
  limits: { memory: 1Gi }

env: []
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
