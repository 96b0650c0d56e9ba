apiVersion: apps/v1
kind: Deployment
metadata:
  name: swishpress-worker
spec:
  replicas: 2
  # Two versions must not share the database, so the old pods stop first. docs/operations.md has the upgrade's steps.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: swishpress, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: swishpress, app.kubernetes.io/component: worker}
    spec:
      # On SIGTERM a worker stores its search's last checkpoint, which may be gigabytes, and hands the job back.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: worker
          image: swishpress-worker
          envFrom:
            - configMapRef: {name: swishpress}
            - secretRef: {name: swishpress}
          startupProbe: {exec: {command: [swishpress, worker, --check]}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 30}
          # The check asks the database, so it must fail for longer than a restart of the database takes.
          livenessProbe: {exec: {command: [swishpress, worker, --check]}, periodSeconds: 60, timeoutSeconds: 30, failureThreshold: 5}
          # Requests default to the limits, so that a node with the static CPU manager gives the pod cores of its own.
          resources:
            limits: {cpu: "4", memory: 16Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: jobs, mountPath: /tmp}]
      # Holds the running job's uploads, checkpoint and results.
      volumes: [{name: jobs, emptyDir: {}}]
