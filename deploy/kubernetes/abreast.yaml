apiVersion: v1
kind: Namespace
metadata:
  name: abreast
  labels:
    pod-security.kubernetes.io/enforce: privileged # for the host paths and the host port
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: abreast
  namespace: abreast
data:
  abreast.toml: |
    # With no [models.NAME] table the default models are served. Each node's /srv/abreast/models is /models here.
    # Every node would open a camera that is named here. For cameras, give each node a file of its own: see args.
    [server]
    log_format = "json"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: abreast
  namespace: abreast
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: abreast }
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: { maxUnavailable: 1 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: abreast }
    spec:
      nodeSelector: { abreast/jetson: "true" }
      runtimeClassName: nvidia
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set variables named ABREAST_*
      terminationGracePeriodSeconds: 75
      securityContext:
        supplementalGroups: [44, 104] # video and render; check with `getent group video render` on a node
      initContainers:
        - name: own-store # the kubelet makes a host folder for root
          image: abreast:jetson
          imagePullPolicy: IfNotPresent
          command: [chown, "10001:10001", /var/lib/abreast]
          env:
            - { name: NVIDIA_VISIBLE_DEVICES, value: void }
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL], add: [CHOWN] }
          volumeMounts:
            - { name: store, mountPath: /var/lib/abreast }
      containers:
        - name: server
          image: abreast:jetson
          imagePullPolicy: IfNotPresent
          # For cameras, serve /models/abreast.toml. Each key of the Secret is a password_file in /etc/abreast-key.
          args: [serve, /etc/abreast/abreast.toml, --host, 0.0.0.0, --port, "8000"]
          env:
            - { name: ABREAST_API_KEY_FILE, value: /etc/abreast-key/api-key }
            - { name: ABREAST_COUNTERS, value: /run/abreast/counters.json }
          ports:
            - { name: http, containerPort: 8000, hostPort: 8000 } # the host port is for nginx
          # The port opens once the default models are downloaded. From then on the server is live, and it is
          # ready when its engines are built, however long that takes.
          startupProbe:
            httpGet: { path: /v2/health/live, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: { path: /v2/health/live, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /v2/health/ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"] # until the Service has stopped sending
          resources: # no CPU limit, since throttling would break deadlines
            requests: { cpu: "2", memory: 2Gi }
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/abreast, readOnly: true }
            - { name: key, mountPath: /etc/abreast-key, readOnly: true }
            - { name: models, mountPath: /models, readOnly: true }
            - { name: store, mountPath: /var/lib/abreast }
            - { name: counters, mountPath: /run/abreast, readOnly: true }
            - { name: release, mountPath: /etc/nv_tegra_release, readOnly: true }
        - name: counters # only root may read the DRAM counters
          image: abreast:jetson
          imagePullPolicy: IfNotPresent
          args: [counters, --out, /run/abreast/counters.json]
          env:
            - { name: NVIDIA_VISIBLE_DEVICES, value: void }
          resources:
            requests: { cpu: 20m, memory: 64Mi }
            limits: { memory: 256Mi }
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: counters, mountPath: /run/abreast }
            - { name: debugfs, mountPath: /sys/kernel/debug, readOnly: true }
            - { name: power-modes, mountPath: /etc/nvpmodel.conf, readOnly: true }
            - { name: power-mode, mountPath: /var/lib/nvpmodel, readOnly: true }
      volumes:
        - { name: config, configMap: { name: abreast } }
        - { name: key, secret: { secretName: abreast } }
        - { name: counters, emptyDir: { medium: Memory, sizeLimit: 1Mi } }
        - { name: models, hostPath: { path: /srv/abreast/models, type: DirectoryOrCreate } }
        - { name: store, hostPath: { path: /srv/abreast/store, type: DirectoryOrCreate } }
        - { name: release, hostPath: { path: /etc/nv_tegra_release, type: File } }
        - { name: debugfs, hostPath: { path: /sys/kernel/debug, type: Directory } }
        - { name: power-modes, hostPath: { path: /etc/nvpmodel.conf } }
        - { name: power-mode, hostPath: { path: /var/lib/nvpmodel } }
---
apiVersion: v1
kind: Service
metadata:
  name: abreast
  namespace: abreast
spec:
  selector: { app.kubernetes.io/name: abreast }
  ports:
    - { name: http, port: 8000, targetPort: http }
