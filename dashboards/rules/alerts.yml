# Generated from alerts.template.yml by `python -m dashboards`.
# These need recording.yml. docs/dashboards.md says what to do about each.
groups:
  - name: ebpf-trace-jobs
    rules:
      # A job is stuck if one node can tell that by itself, or if a rank waits and no rank on any node makes progress.
      # An older exporter gives only the age of a call. An idle thread sits in read for ever, so only some libraries count.
      - record: slurm_job:ebpf_trace_stuck:seconds
        expr: |
          max by (slurm_job, launch, user, namespace) (
            (ebpf_trace_stuck_seconds > 0)
            or (
              (min by (slurm_job, launch, user, namespace) (ebpf_trace_quiet_seconds) >= 10)
              and on (slurm_job, launch, user, namespace) (
                ebpf_trace_oldest_call_age_seconds{lib=~"cuda|cudart|hip|mpi|nccl|omp|rccl|shmem|torch", rank!=""} >= 10
              )
            )
            or (
              ebpf_trace_oldest_call_age_seconds{lib=~"cuda|cudart|hip|mpi|nccl|omp|rccl|shmem|torch"}
              unless on (slurm_job, launch, user, namespace) ebpf_trace_stuck_seconds
            )
          )

      # An exporter that restarts counts from zero. If the job has been stuck ever since, the earlier time still holds.
      - record: slurm_job:ebpf_trace_stuck_since:timestamp
        expr: |
          (
            last_over_time(slurm_job:ebpf_trace_stuck_since:timestamp[1h])
            and (
              time() - slurm_job:ebpf_trace_stuck:seconds
              < 60 + max by (slurm_job, launch, user, namespace) (
                0 * ebpf_trace_processes + on (job, instance) group_left () ebpf_trace_start_time_seconds
              )
            )
          )
          or time() - slurm_job:ebpf_trace_stuck:seconds

      - alert: EbpfTraceJobStuck
        expr: |
          time() - slurm_job:ebpf_trace_stuck_since:timestamp > 600
        labels:
          severity: warning
        annotations:
          summary: A process of this job has been in one call for {{ $value | humanizeDuration }}.

      # In a job that hangs, who waits least says only who has not got there.
      # The cause is looked up for the summary. As a label, any change in it would end the alert and start a new one.
      - alert: EbpfTraceStraggler
        expr: |
          (
            slurm_job:ebpf_trace_median_waiting:ratio_rate5m
            - on (slurm_job, launch, user, namespace) group_right ()
            rank:ebpf_trace_waiting:ratio_rate5m
          ) >= 0.2
          unless rank:ebpf_trace_covered_by_gpu:ratio_rate5m
          unless on (slurm_job, launch, user, namespace) ALERTS{alertname="EbpfTraceJobStuck"}
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            Rank {{ $labels.rank }} on {{ $labels.instance }} arrives last:
            the others lose {{ $value | humanizePercentage }} of their time waiting for it.
            {{- with printf
            "rank:ebpf_trace_cause:ratio_rate5m{instance=%q, rank=%q, slurm_job=%q, launch=%q, user=%q, namespace=%q}"
            $labels.instance $labels.rank $labels.slurm_job $labels.launch $labels.user $labels.namespace | query }}
            Cause: {{ first . | label "cause" }}, for {{ first . | value | humanizePercentage }} more of its time
            than a typical rank.
            {{- end }}

      # A function that fails at its first call starts above zero, where increase() sees nothing.
      # The functions left out are those that the catalog expects to fail in a healthy job.
      - alert: EbpfTraceCudaErrors
        expr: |
          sum by (slurm_job, launch, user, namespace, instance, function) (
            (
              max_over_time(ebpf_trace_errors_total{lib=~"cuda|cudart|hip"}[10m])
              unless last_over_time(ebpf_trace_errors_total{lib=~"cuda|cudart|hip"}[1h] offset 10m)
            )
            or increase(ebpf_trace_errors_total{lib=~"cuda|cudart|hip"}[10m])
          ) > 0
          unless on (function) last_over_time(ebpf_trace_errors_total{
            function=~"cu.*Get(?:|P2P)Attribute.*|cu.*GetParamInfo|cuCtxEnablePeerAccess|cuCtxGet.*|cuDeviceCanAccessPeer|cuGet(?:ProcAddress|ExportTable)|cuMem(?:RetainAllocationHandle|GetAccess|GetAddressRange|GetAllocationPropertiesFromHandle|GetHandleForAddressRange)|cuMemHostGet(?:DevicePointer|Flags)|cuda(?:Get|PeekAt)LastError|cuda.*Get(?:|P2P)Attribute.*|cuda.*GetParamInfo|cudaDeviceCanAccessPeer|cudaDeviceEnablePeerAccess|cudaGet(?:DriverEntryPoint.*|ExportTable)|cudaHostGet(?:DevicePointer|Flags)|hip(?:Device|Ctx)EnablePeerAccess|hip.*Get(?:|P2P)Attribute.*|hipCtxGet.*|hipDeviceCanAccessPeer|hipGet(?:ProcAddress|DriverEntryPoint)|hipHostGet(?:DevicePointer|Flags)|hipMem(?:RetainAllocationHandle|GetAccess|GetAddressRange|GetAllocationPropertiesFromHandle|GetHandleForAddressRange)|hipMemPtrGetInfo|hipModule(?:Load|GetFunction)"
          }[10m])
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.function }} fails on {{ $labels.instance }}."

      # Xid 45 follows other errors, and also an ordinary kill. The series may end with the job before the alert does.
      - alert: EbpfTraceGpuXid
        expr: |
          time() - max by (slurm_job, launch, user, namespace, instance, gpu, xid) (
            last_over_time(ebpf_trace_gpu_xid_time_seconds{xid!="45"}[10m])
          ) < 600
        labels:
          severity: warning
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.instance }} has reported Xid {{ $labels.xid }}.

      - alert: EbpfTraceGpuLost
        expr: max by (instance, gpu) (last_over_time(ebpf_trace_gpu_lost[10m]))
        labels:
          severity: warning
        annotations:
          summary: The driver can no longer reach GPU {{ $labels.gpu }} on {{ $labels.instance }}.

      # A busy GPU is meant to reach its power cap.
      - alert: EbpfTraceGpuSlowed
        expr: |
          max by (instance, gpu, reason) (
            avg_over_time(ebpf_trace_gpu_lowered_ratio{reason=~"heat|power_brake|hardware"}[5m])
          ) >= 0.2
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            The clock of GPU {{ $labels.gpu }} on {{ $labels.instance }} is lowered
            {{ $value | humanizePercentage }} of the time ({{ $labels.reason }}).

  - name: ebpf-trace-exporters
    rules:
      # As above: an exporter may have lost calls before its first scrape.
      - alert: EbpfTraceDataLost
        expr: |
          (
            (max_over_time(ebpf_trace_lost_total[10m]) unless last_over_time(ebpf_trace_lost_total[1h] offset 10m))
            or increase(ebpf_trace_lost_total[10m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: Calls on {{ $labels.instance }} go unrecorded ({{ $labels.reason }}). The exporter's log names the cure.

      - alert: EbpfTraceSeriesFolded
        expr: ebpf_trace_folded{what=~"job|rank"} > 0
        for: 10m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} has no room for the series of every {{ $labels.what }}, and counts {{ $value }} as other."

      - alert: EbpfTraceExporterDown
        expr: |
          up == 0 and on (job, instance) (last_over_time(ebpf_trace_start_time_seconds[1h]) or up{job="ebpf-trace"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} does not answer, so its jobs are not seen."
