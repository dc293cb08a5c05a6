# Audits the running cluster once, before a rollout. Go ahead only if .status.jobStatus is
# SUCCEEDED: KubeRay also calls a job "Complete" when someone stopped it.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: fleetcheck-gate
spec:
  # The serving cluster itself. A new cluster for the job could get other machines.
  clusterSelector: {ray.io/cluster: gpu-fleet}
  # Runs on the head, which mounts the spec.
  entrypoint: fleetcheck run /etc/fleetcheck/spec.yaml --level standard
  activeDeadlineSeconds: 3600
