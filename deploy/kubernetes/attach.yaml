# Lets the `kubernetes` driver attach the pods of the namespace that this is applied to.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: sandyard-attach}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, delete]}  # delete is only for --on-end delete
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: sandyard-attach}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: sandyard-attach}
subjects:
  - {kind: ServiceAccount, name: sandyard, namespace: sandyard}
