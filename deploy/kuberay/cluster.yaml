# A Ray cluster with an AMD and a Blackwell worker group. Only the head has fleetcheck installed.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: gpu-fleet
spec:
  rayVersion: 2.61.0
  # KubeRay makes a Secret with the cluster's name, and passes the token to the cluster's pods.
  authOptions: {mode: token}

  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        containers:
          - name: ray-head
            image: fleetcheck
            # Without it, a ray:// session often fails to start while the monitor's is open.
            env: [{name: GRPC_ENABLE_FORK_SUPPORT, value: "0"}]
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: client, containerPort: 10001}
            resources:
              limits: {cpu: "2", memory: 8Gi}
            volumeMounts: [{name: spec, mountPath: /etc/fleetcheck, readOnly: true}]
        volumes:
          - name: spec
            configMap: {name: fleetcheck-spec}

  # Each worker takes all of a machine's GPUs, and uses the machine's name. So a finding names the
  # machine to cordon, and a replaced pod does not count as missing. spec.yaml selects by `labels`.
  workerGroupSpecs:
    - groupName: amd
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      labels: {pool: amd}
      rayStartParams: {node-name: $NODE_NAME}
      template:
        spec:
          nodeSelector: {pool: amd}
          tolerations: [{key: amd.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: ray-worker
              image: serving-rocm
              env:
                - name: NODE_NAME
                  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
              resources:
                limits: {cpu: "32", memory: 256Gi, amd.com/gpu: "8"}
              volumeMounts: [{name: models, mountPath: /models, readOnly: true}]
          volumes:
            - name: models
              persistentVolumeClaim: {claimName: models, readOnly: true}

    - groupName: blackwell
      replicas: 4
      minReplicas: 4
      maxReplicas: 4
      labels: {pool: blackwell}
      rayStartParams: {node-name: $NODE_NAME}
      template:
        spec:
          nodeSelector: {pool: blackwell}
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: ray-worker
              image: serving-cuda
              env:
                - name: NODE_NAME
                  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
              resources:
                limits: {cpu: "32", memory: 256Gi, nvidia.com/gpu: "4"}
              volumeMounts: [{name: models, mountPath: /models, readOnly: true}]
          volumes:
            - name: models
              persistentVolumeClaim: {claimName: models, readOnly: true}
