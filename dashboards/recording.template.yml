# Who waits, the POP metrics, and why a rank is late, across all nodes of a job. docs/dashboards.md explains each.
#
# A job is a (slurm_job, launch, user, namespace). Outside Slurm and pods, `launch` tells one mpirun from another. An ID
# may come from the environment, so users are never added together. On Kubernetes, a job's ranks are in different pods.
groups:
  - name: ebpf-trace-recording
    rules:
      # Only a running rank has an oldest call. One that has ended would otherwise count for five more minutes.
      - record: rank:ebpf_trace_waiting:ratio_rate5m
        expr: |
          clamp_max(
            (
              rate(ebpf_trace_rank_wait_seconds_total{rank=~"[0-9]+"}[5m])
              + rate(ebpf_trace_rank_estimated_missed_wait_seconds_total[5m])
            ) / (rate(ebpf_trace_rank_observed_seconds_total[5m]) > 0),
            1
          )
          and ignoring (lib, function, category, peer) ebpf_trace_oldest_call_age_seconds

      # Ranks that repeat belong to several steps of a Slurm job, which must not be compared. Nor is a lone rank judged.
      - record: slurm_job:ebpf_trace_judged_ranks:count
        expr: |
          (count by (slurm_job, launch, user, namespace) (rank:ebpf_trace_waiting:ratio_rate5m) > 1)
          == count by (slurm_job, launch, user, namespace) (
            count by (slurm_job, launch, user, namespace, rank) (rank:ebpf_trace_waiting:ratio_rate5m)
          )

      - record: slurm_job:ebpf_trace_parallel_efficiency:ratio_rate5m
        expr: |
          avg by (slurm_job, launch, user, namespace) (1 - rank:ebpf_trace_waiting:ratio_rate5m)
          and slurm_job:ebpf_trace_judged_ranks:count

      - record: slurm_job:ebpf_trace_communication_efficiency:ratio_rate5m
        expr: |
          max by (slurm_job, launch, user, namespace) (1 - rank:ebpf_trace_waiting:ratio_rate5m)
          and slurm_job:ebpf_trace_judged_ranks:count

      # Where no rank works at all, none works more than another.
      - record: slurm_job:ebpf_trace_load_balance:ratio_rate5m
        expr: |
          slurm_job:ebpf_trace_parallel_efficiency:ratio_rate5m
            / (slurm_job:ebpf_trace_communication_efficiency:ratio_rate5m > 0)
          or (slurm_job:ebpf_trace_communication_efficiency:ratio_rate5m == 0) + 1

      # The upper of the two middle ranks. quantile() alone takes their mean, which halves the gap when half are late.
      - record: slurm_job:ebpf_trace_median_waiting:ratio_rate5m
        expr: |
          min by (slurm_job, launch, user, namespace) (
            rank:ebpf_trace_waiting:ratio_rate5m
            >= on (slurm_job, launch, user, namespace) group_left ()
            quantile by (slurm_job, launch, user, namespace) (0.5, rank:ebpf_trace_waiting:ratio_rate5m)
          )
          and slurm_job:ebpf_trace_judged_ranks:count

      # In a job with GPU collectives, a rank that waits less than others holds nobody up while its own GPU has work.
      - record: rank:ebpf_trace_covered_by_gpu:ratio_rate5m
        expr: |
          (
            rank:ebpf_trace_waiting:ratio_rate5m
            > on (slurm_job, launch, user, namespace) group_left () 0.15 * slurm_job:ebpf_trace_median_waiting:ratio_rate5m
          )
          and on (slurm_job, launch, user, namespace) (
            rate(ebpf_trace_call_duration_seconds_count{@GPU_COLLECTIVE_LIBS@, category!="other"}[5m]) > 0
          )

  # These read seven series of every rank. In a group of their own, they cannot delay the rules that the alerts need.
  - name: ebpf-trace-causes
    rules:
      # The late ranks, by the rule of the straggler alert. The rules below give series only while a job has one.
      - record: rank:ebpf_trace_lateness:ratio_rate5m
        expr: |
          (
            slurm_job:ebpf_trace_median_waiting:ratio_rate5m
            - on (slurm_job, launch, user, namespace) group_right ()
            rank:ebpf_trace_waiting:ratio_rate5m
          ) >= 0.2
          unless rank:ebpf_trace_covered_by_gpu:ratio_rate5m
          unless on (slurm_job, launch, user, namespace) ALERTS{alertname="EbpfTraceJobStuck"}
