apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
  namespace: draftmesh
spec:
  # A rollout must not wait for a spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: draftmesh
          env:
            - {name: DRAFTMESH_DEVICE, value: cuda}
            - {name: DRAFTMESH_MAX_RUNNING, value: "128"}
          resources:
            requests: {memory: 16Gi, nvidia.com/gpu: 1}
            limits: {nvidia.com/gpu: 1}
