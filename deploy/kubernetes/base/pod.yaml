# What the four services' pods have in common.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: all
spec:
  template:
    spec:
      # The preStop pause, DRAFTMESH_DRAIN_S, and time to close.
      terminationGracePeriodSeconds: 50
      automountServiceAccountToken: false
      # Otherwise a Service named draftmesh would set DRAFTMESH_PORT.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: draftmesh
          envFrom:
            - configMapRef: {name: settings}
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: draftmesh, key: redis-password}}
            - name: DRAFTMESH_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@redis:6379
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: draftmesh, key: hf-token, optional: true}}
          # /health also fails for want of a worker or of the store, which a restart would not mend.
          startupProbe:
            httpGet: {path: /metrics, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360 # Half an hour, for the download.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Connections keep coming until every node has heard that the pod is leaving.
            preStop: {sleep: {seconds: 5}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
