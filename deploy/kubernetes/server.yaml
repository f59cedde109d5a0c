# Two servers. Apply rbac.yaml first, and make the Secret that docs/deploying.md describes.
apiVersion: v1
kind: ConfigMap
metadata:
  name: sandyard-config
  namespace: sandyard
data:
  config.toml: |
    [server]
    public_health = true

    [backends.pods]
    driver = "kubernetes"
---
apiVersion: v1
kind: Service
metadata:
  name: sandyard
  namespace: sandyard
spec:
  selector: {app.kubernetes.io/name: sandyard-server}
  ports:
    - {name: api, port: 8700}
---
# Not a Deployment, since a server's home is its identity, and holds its images and datasets.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sandyard-server
  namespace: sandyard
spec:
  replicas: 2
  serviceName: sandyard
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: sandyard-server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sandyard-server}
    spec:
      serviceAccountName: sandyard
      enableServiceLinks: false  # they would be variables that begin with SANDYARD_
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: sandyard-server}
      containers:
        - name: server
          image: localhost/sandyard:1  # the one that you built from deploy/Dockerfile
          args: [serve, --listen, "0.0.0.0:8700", --advertise, $(POD_IP)]
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: SANDYARD_DATABASE
              valueFrom: {secretKeyRef: {name: sandyard, key: database}}
            - {name: SANDYARD_CONFIG, value: /etc/sandyard/config/config.toml}
            - {name: SANDYARD_SECRETS_KEY_FILE, value: /etc/sandyard/key/secrets.key}
          ports:
            - {name: api, containerPort: 8700}
          startupProbe: {httpGet: {path: /healthz, port: api}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /healthz, port: api}, timeoutSeconds: 10}
          readinessProbe: {httpGet: {path: /readyz, port: api}, timeoutSeconds: 5, periodSeconds: 5}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/sandyard}
            - {name: config, mountPath: /etc/sandyard/config}
            - {name: key, mountPath: /etc/sandyard/key}
            - {name: temporary, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: sandyard-config}}
        - name: key
          secret:
            secretName: sandyard
            defaultMode: 0440
            items: [{key: secrets.key, path: secrets.key}]
        - {name: temporary, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
