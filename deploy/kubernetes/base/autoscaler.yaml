# Needs the two series in the custom metrics API. Without them the number of workers stays as it is.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: worker}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: draftmesh_worker_requests_waiting}
        target: {type: AverageValue, averageValue: "4"}
    # Enough workers empty the queue, and the queue alone would then remove them again.
    - type: Pods
      pods:
        metric: {name: draftmesh_worker_requests_running}
        target: {type: AverageValue, averageValue: "12"} # Three quarters of DRAFTMESH_MAX_RUNNING.
  behavior:
    # A new worker takes minutes to load, and one that leaves takes its cache along.
    scaleUp:
      policies: [{type: Pods, value: 2, periodSeconds: 120}]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
