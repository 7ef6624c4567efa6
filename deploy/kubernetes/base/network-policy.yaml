# Only the gateway checks keys, so nothing else is open to the cluster. Egress is not limited: pods download the model.
# This first policy selects every pod of the mesh, and so closes whatever the others do not open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: prometheus-scrapes
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: draftmesh}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
          # An expression, because Kustomize would overwrite this label in matchLabels.
          podSelector:
            matchExpressions: [{key: app.kubernetes.io/name, operator: In, values: [prometheus]}]
      ports: [{port: http}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: clients-call-the-gateway
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: gateway}
  ingress:
    - ports: [{port: http}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gateway-calls-the-services
spec:
  podSelector:
    matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [worker, ingest, kv-index]}]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: gateway}
      ports: [{port: http}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kv-index-follows-the-workers
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: worker}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: kv-index}
      ports: [{port: kv-events}, {port: kv-replay}]
    # A worker that is too busy to answer the gateway's probes still shows on this port that it is alive.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: gateway}
      ports: [{port: kv-events}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: services-use-the-store
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: redis}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: draftmesh}
      ports: [{port: redis}]
