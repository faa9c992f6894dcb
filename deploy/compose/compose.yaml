# Prometheus and Grafana for the exporters in prometheus/nodes.yml. The profile "exporter" adds one for this machine.
name: ebpf-trace

services:
  prometheus:
    image: prom/prometheus:v2.53.0
    restart: unless-stopped
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - ../../dashboards/rules:/etc/ebpf-trace/rules:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:11.6.0
    restart: unless-stopped
    depends_on: [prometheus]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to a password for Grafana's user admin}
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ../../dashboards/grafana:/var/lib/grafana/dashboards/ebpf-trace:ro
      - ../../dashboards/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../../dashboards/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - grafana:/var/lib/grafana

  exporter:
    profiles: [exporter]
    image: ebpf-trace:0.1.0
    build:
      context: ../..
      dockerfile: deploy/Containerfile
    restart: unless-stopped
    pid: host
    uts: host
    read_only: true
    tmpfs: [/run/ebpf-trace]
    # For the users' names.
    volumes:
      - /etc/passwd:/etc/passwd:ro
    # As in deploy/kubernetes/base/daemonset.yaml, which says why.
    cap_drop: [ALL]
    cap_add: [BPF, PERFMON, SYS_PTRACE, DAC_READ_SEARCH, CHECKPOINT_RESTORE, SETUID, SETGID, KILL, CHOWN, SYS_NICE, IPC_LOCK]
    security_opt:
      - no-new-privileges
      - apparmor=unconfined
      - label=disable
      - seccomp=unconfined

volumes:
  prometheus:
  grafana:
