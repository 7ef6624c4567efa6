# The mesh with CPU workers. It needs the Secret that docs/guide/deploying.md shows.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: draftmesh
resources:
  - redis.yaml
  - ingest.yaml
  - worker.yaml
  - kv-index.yaml
  - gateway.yaml
  - autoscaler.yaml
  - network-policy.yaml
labels:
  - pairs: {app.kubernetes.io/name: draftmesh}
    includeSelectors: true
patches:
  - path: pod.yaml
    target: {kind: Deployment}
# The name carries a hash of the settings, so a change to them rolls the pods.
configMapGenerator:
  - name: settings
    literals:
      - DRAFTMESH_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
      - DRAFTMESH_HOST=0.0.0.0
      - DRAFTMESH_DRAIN_S=30
images:
  - {name: draftmesh-service, newTag: 0.1.0}
  - {name: draftmesh-worker, newTag: 0.1.0}
