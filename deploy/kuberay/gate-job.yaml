# Audits the running cluster once, before a rollout. The pod's exit code is the audit's.
# A plain Job needs only the head, so a worker that never comes up is named in the report.
apiVersion: batch/v1
kind: Job
metadata:
  name: fleetcheck-audit
spec:
  # A failed audit must not be tried again until it passes.
  backoffLimit: 0
  activeDeadlineSeconds: 3600
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gate
          image: registry.example.com/fleetcheck:v1 # as in kustomization.yaml
          args:
            - submit
            - /etc/fleetcheck/spec.yaml
            - --address=http://gpu-fleet-head-svc:8265
            - --level=standard
          env:
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom: {secretKeyRef: {name: gpu-fleet, key: auth_token}}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: spec, mountPath: /etc/fleetcheck, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: spec
          configMap: {name: fleetcheck-spec}
        - name: tmp
          emptyDir: {}
