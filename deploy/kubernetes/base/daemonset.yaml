apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ebpf-trace
spec:
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "10435"
    spec:
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      # GPU nodes are usually tainted.
      tolerations:
        - operator: Exists
      containers:
        - name: ebpf-trace
          image: ebpf-trace:0.1.0
          args: [serve, --config, /etc/ebpf-trace/serve.toml]
          ports:
            - name: metrics
              containerPort: 10435
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          # No CPU limit: a throttled tracer would be late in taking probes off a job that they slow.
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              # Those of deploy/systemd/ebpf-trace.service, which says why. SYS_NICE and IPC_LOCK stand for its
              # Nice= and LimitMEMLOCK=, which a pod cannot set.
              add: [BPF, PERFMON, SYS_PTRACE, DAC_READ_SEARCH, CHECKPOINT_RESTORE, SETUID, SETGID, KILL, CHOWN, SYS_NICE, IPC_LOCK]
            # The runtimes' default profiles hide other containers' processes, or refuse perf_event_open.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
            seccompProfile: {type: Unconfined}
          volumeMounts:
            - {name: config, mountPath: /etc/ebpf-trace, readOnly: true}
            - {name: run, mountPath: /run/ebpf-trace}
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
      volumes:
        - name: config
          configMap: {name: ebpf-trace}
        # The root is read-only, so this holds the cache too, which under `serve` takes at most 21 MiB.
        - name: run
          emptyDir: {medium: Memory, sizeLimit: 24Mi}
        # The folders' names tell a pod's name and namespace from its UID. No log is read.
        - name: pod-logs
          hostPath: {path: /var/log/pods, type: Directory}
