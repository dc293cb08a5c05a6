# The gate as a RayJob. Prefer gate-job.yaml: KubeRay holds a RayJob back until the cluster is ready,
# so this one gives no report if a worker has never come up.
# Go ahead only if .status.jobStatus is SUCCEEDED: KubeRay also calls a stopped job "Complete".
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: fleetcheck-gate
spec:
  # The serving cluster itself. A new cluster for the job could get other machines.
  clusterSelector: {ray.io/cluster: gpu-fleet}
  # Runs on the head, which mounts the spec.
  entrypoint: fleetcheck run /etc/fleetcheck/spec.yaml --level standard
  preRunningDeadlineSeconds: 120
  activeDeadlineSeconds: 3600
