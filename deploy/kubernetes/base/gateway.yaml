apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/component: gateway}
    spec:
      containers:
        - name: draftmesh
          image: draftmesh-service
          args:
            - gateway
            - --port=8000
            - --ingest-url=http://ingest:8002
            - --kv-index-url=http://kv-index:8003
            - --api-keys-file=/keys/api-keys
          env:
            - name: DRAFTMESH_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: draftmesh, key: admin-key}}
          ports:
            - {name: http, containerPort: 8000}
          livenessProbe:
            httpGet: {path: /metrics, port: http}
          resources:
            requests: {cpu: "1", memory: 512Mi}
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
      volumes:
        - name: keys
          secret:
            secretName: draftmesh
            items: [{key: api-keys, path: api-keys}]
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {app.kubernetes.io/component: gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: gateway}
