# Values for three nodes that share a Redis. The chart does not install one.
replicas: 3
caSecret: outpace-ca
server:
  store:
    url: redis://redis:6379
    password: ${file:/run/secrets/outpace/redis-password}
