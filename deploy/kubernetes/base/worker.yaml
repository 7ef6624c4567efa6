# No replicas, which the autoscaler owns. Gateways and kv-index reach a worker at the address that it puts in Redis.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/component: worker}
    spec:
      containers:
        - name: draftmesh
          image: draftmesh-worker
          args:
            - worker
            - --port=8001
            - --kv-events-port=5557
            - --kv-replay-port=5558
            - --private-kv-events
            - --host=$(POD_IP)
            - --allow-unauthenticated
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # The default is a thread for each of the node's cores.
            - name: DRAFTMESH_THREADS
              valueFrom: {resourceFieldRef: {resource: requests.cpu}}
            - {name: DRAFTMESH_MAX_RUNNING, value: "16"}
          ports:
            - {name: http, containerPort: 8001}
            - {name: kv-events, containerPort: 5557}
            - {name: kv-replay, containerPort: 5558}
          # A worker's /health depends on nothing but its own engine.
          livenessProbe:
            httpGet: {path: /health, port: http}
            failureThreshold: 30 # Five minutes, which is how long the gateway waits for a busy worker.
          resources:
            requests: {cpu: "4", memory: 6Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: worker
spec:
  clusterIP: None # For Prometheus's DNS discovery.
  selector: {app.kubernetes.io/component: worker}
  ports:
    - {name: http, port: 8001, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
