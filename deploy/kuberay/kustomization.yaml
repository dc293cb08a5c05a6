# kubectl apply -k deploy/kuberay
# The gates are not listed here: create one for each rollout.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [cluster.yaml, monitor.yaml]

configMapGenerator:
  - name: fleetcheck-spec
    files: [spec.yaml]
    # A fixed name, so that a new spec reaches the head without replacing its pod.
    options: {disableNameSuffixHash: true}

# Put your own images here. All three need the same Ray and the same Python, patch number included.
images:
  - {name: fleetcheck, newName: registry.example.com/fleetcheck, newTag: v1}
  - {name: serving-rocm, newName: registry.example.com/serving-rocm, newTag: v1}
  - {name: serving-cuda, newName: registry.example.com/serving-cuda, newTag: v1}
