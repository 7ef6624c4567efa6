apiVersion: apps/v1
kind: Deployment
metadata:
  name: kv-index
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: kv-index}
  template:
    metadata:
      labels: {app.kubernetes.io/component: kv-index}
    spec:
      containers:
        - name: draftmesh
          image: draftmesh-service
          args: [kv-index, --port=8003, --allow-unauthenticated]
          env:
            - {name: DRAFTMESH_MODEL, value: ""} # Without a model, it follows the workers of all.
          ports:
            - {name: http, containerPort: 8003}
          livenessProbe:
            httpGet: {path: /metrics, port: http}
          resources:
            requests: {cpu: 500m, memory: 1280Mi} # The index may grow to 1 GiB.
---
apiVersion: v1
kind: Service
metadata:
  name: kv-index
spec:
  selector: {app.kubernetes.io/component: kv-index}
  ports:
    - {name: http, port: 8003, targetPort: http}
