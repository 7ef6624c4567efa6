# The mesh with one NVIDIA GPU for each worker.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - {name: draftmesh-worker, newName: draftmesh-worker-cuda}
patches:
  - path: worker.yaml
  - target: {kind: HorizontalPodAutoscaler}
    patch: |-
      - {op: replace, path: /spec/metrics/1/pods/target/averageValue, value: "96"}
