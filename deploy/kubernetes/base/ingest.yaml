apiVersion: apps/v1
kind: Deployment
metadata:
  name: ingest
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: ingest}
  template:
    metadata:
      labels: {app.kubernetes.io/component: ingest}
    spec:
      containers:
        - name: draftmesh
          image: draftmesh-service
          args: [ingest-server, --port=8002, --allow-unauthenticated]
          ports:
            - {name: http, containerPort: 8002}
          livenessProbe:
            httpGet: {path: /metrics, port: http}
          resources:
            requests: {cpu: 500m, memory: 2Gi} # A build takes up to 64 bytes a token.
---
apiVersion: v1
kind: Service
metadata:
  name: ingest
spec:
  selector: {app.kubernetes.io/component: ingest}
  ports:
    - {name: http, port: 8002, targetPort: http}
