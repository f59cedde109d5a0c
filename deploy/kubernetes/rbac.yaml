# What the `kubernetes` driver needs, and no more. docs/kubernetes.md explains it.
apiVersion: v1
kind: Namespace
metadata:
  name: sandyard
  labels:
    # A pod starts with NET_ADMIN, to take its own network down, and `baseline` forbids that.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sandyard
  namespace: sandyard
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sandyard
  namespace: sandyard
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, delete]
  # A WebSocket is opened with `get`, and newer clusters ask for `create` as well.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # They tell of a container's start sooner than its pod does, and of a volume that cannot be made. It works without them.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
  # The guest program, which pods mount.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create, get]
  # Its UID tells this cluster from another.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [sandyard]
    verbs: [get]
  # Only for a backend with `storage_class`.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create, get, list, watch, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sandyard
  namespace: sandyard
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: sandyard}
subjects:
  - {kind: ServiceAccount, name: sandyard, namespace: sandyard}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sandyard
rules:
  # For their architecture, region, size and GPUs. The config can state those instead.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
  # Only for a backend with `runtime_class`.
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [get]
  # Only to tell of a `storage_class` that does not exist. It works without them.
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sandyard
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sandyard}
subjects:
  - {kind: ServiceAccount, name: sandyard, namespace: sandyard}
