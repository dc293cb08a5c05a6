# All that quarantine through Kubernetes needs. It cannot read, evict or delete a pod.
# Give the monitor's pod `serviceAccountName: fleetcheck-quarantine` and
# `automountServiceAccountToken: true`. If it does not run in `default`, change the three
# lines marked below.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: fleetcheck-quarantine
  namespace: default # the monitor's namespace
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fleetcheck-quarantine
rules:
  # The taint, and the annotations that mark it as ours.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  # The condition.
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: fleetcheck-quarantine
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: fleetcheck-quarantine}
subjects:
  - kind: ServiceAccount
    name: fleetcheck-quarantine
    namespace: default # the monitor's namespace
---
# Events about a node are always in `default`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fleetcheck-quarantine
  namespace: default
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: fleetcheck-quarantine
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: fleetcheck-quarantine}
subjects:
  - kind: ServiceAccount
    name: fleetcheck-quarantine
    namespace: default # the monitor's namespace
