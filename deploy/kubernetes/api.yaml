apiVersion: apps/v1
kind: Deployment
metadata:
  name: swishpress-api
spec:
  replicas: 2
  # Two versions must not share the database, so the old pods stop first. docs/operations.md has the upgrade's steps.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: swishpress, app.kubernetes.io/component: api}
  template:
    metadata:
      labels: {app.kubernetes.io/name: swishpress, app.kubernetes.io/component: api}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: api
          image: swishpress-api
          ports: [{name: http, containerPort: 8000}]
          envFrom:
            - configMapRef: {name: swishpress}
            - secretRef: {name: swishpress}
            - secretRef: {name: swishpress-api}
          # A starting API waits up to two minutes for the database.
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2, failureThreshold: 90}
          readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 10, timeoutSeconds: 5}
          # Time for the Service to stop sending it requests.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: uploads, mountPath: /tmp}]
      # Uploads are spooled here on their way to the store.
      volumes: [{name: uploads, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata:
  name: swishpress
spec:
  selector: {app.kubernetes.io/name: swishpress, app.kubernetes.io/component: api}
  ports: [{name: http, port: 8000, targetPort: http}]
