# Generated from recording.template.yml and causes.py by `python -m dashboards`.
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
            rate(ebpf_trace_call_duration_seconds_count{lib=~"nccl|rccl", category!="other"}[5m]) > 0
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

      # Each rank's split, in the jobs that have a late rank.
      - record: rank:ebpf_trace_state:ratio_rate5m
        expr: |
          (
            label_replace(rate(ebpf_trace_rank_state_seconds_total{state!="waiting"}[5m]), "threads", "lead", "", "")
            or label_replace(
              rate(ebpf_trace_rank_other_threads_seconds_total{state!="waiting"}[5m])
              or 0 * ebpf_trace_rank_state_seconds_total{state!="waiting"} and on (slurm_job, launch, user, namespace) ebpf_trace_rank_other_threads_seconds_total{state!="waiting"},
              "threads", "others", "", ""
            )
          ) / ignoring (state, threads) group_left () (sum without (state) (rate(ebpf_trace_rank_state_seconds_total[5m])) > 0)
          and ignoring (state, threads) (rank:ebpf_trace_waiting:ratio_rate5m and increase(ebpf_trace_rank_samples_total[5m]) >= 30)
          and on (slurm_job, launch, user, namespace) rank:ebpf_trace_lateness:ratio_rate5m

      # The median of the ranks that are not late.
      - record: slurm_job:ebpf_trace_typical_state:ratio_rate5m
        expr: |
          quantile by (slurm_job, launch, user, namespace, threads, state) (0.5, rank:ebpf_trace_state:ratio_rate5m unless ignoring (state, threads) rank:ebpf_trace_lateness:ratio_rate5m)

      # A late rank's share of each state, less a typical rank's.
      - record: rank:ebpf_trace_cause_excess:ratio_rate5m
        expr: |
          (rank:ebpf_trace_state:ratio_rate5m and ignoring (state, threads) rank:ebpf_trace_lateness:ratio_rate5m)
          - on (slurm_job, launch, user, namespace, threads, state) group_left () slurm_job:ebpf_trace_typical_state:ratio_rate5m

      # Time that only moved between user and kernel is no extra work.
      - record: rank:ebpf_trace_cause_net:ratio_rate5m
        expr: |
          clamp_min(rank:ebpf_trace_cause_excess:ratio_rate5m{state=~"user"} + ignoring (state) group_left () clamp_max(rank:ebpf_trace_cause_excess:ratio_rate5m{state=~"kernel"}, 0), 0)
          or clamp_min(rank:ebpf_trace_cause_excess:ratio_rate5m{state=~"kernel"} + ignoring (state) group_left () clamp_max(rank:ebpf_trace_cause_excess:ratio_rate5m{state=~"user"}, 0), 0)
          or clamp_min(rank:ebpf_trace_cause_excess:ratio_rate5m, 0)

      # Writing a file takes the kernel's time as well, and so do many short sleeps.
      - record: rank:ebpf_trace_cause_blocking:ratio_rate5m
        expr: |
          (topk without (state) (1, rank:ebpf_trace_cause_net:ratio_rate5m{state=~"io|sleep"}) and (3 * rank:ebpf_trace_cause_net:ratio_rate5m{state=~"io"} >= ignoring (state) group_left () rank:ebpf_trace_cause_net:ratio_rate5m{state=~"kernel"} or 1 * rank:ebpf_trace_cause_net:ratio_rate5m{state=~"sleep"} >= ignoring (state) group_left () rank:ebpf_trace_cause_net:ratio_rate5m{state=~"kernel"})) + ignoring (state) group_left () rank:ebpf_trace_cause_net:ratio_rate5m{state=~"kernel"}
          or 0 * rank:ebpf_trace_cause_net:ratio_rate5m{state=~"kernel"} and ignoring (state) (topk without (state) (1, rank:ebpf_trace_cause_net:ratio_rate5m{state=~"io|sleep"}) and (3 * rank:ebpf_trace_cause_net:ratio_rate5m{state=~"io"} >= ignoring (state) group_left () rank:ebpf_trace_cause_net:ratio_rate5m{state=~"kernel"} or 1 * rank:ebpf_trace_cause_net:ratio_rate5m{state=~"sleep"} >= ignoring (state) group_left () rank:ebpf_trace_cause_net:ratio_rate5m{state=~"kernel"}))
          or rank:ebpf_trace_cause_net:ratio_rate5m

      # On a busy CPU or under a quota, more work brings more delay. That belongs to the work.
      - record: rank:ebpf_trace_cause_work:ratio_rate5m
        expr: |
          0 * (
            rank:ebpf_trace_cause_blocking:ratio_rate5m{state=~"kernel"} > ignoring (state) group_left () 0.4 * sum without (state) (rank:ebpf_trace_cause_blocking:ratio_rate5m{state=~"user|kernel"})
            or ignoring (state) rank:ebpf_trace_cause_blocking:ratio_rate5m{state=~"user"}
          ) + ignoring (state) group_left () (
            sum without (state) (rank:ebpf_trace_cause_blocking:ratio_rate5m{state=~"user|kernel|preempted|throttled"})
            - sum without (state) (clamp_min(rank:ebpf_trace_cause_blocking:ratio_rate5m{state=~"preempted|throttled"} - rank:ebpf_trace_state:ratio_rate5m{state=~"preempted|throttled"} * ignoring (state) group_left () (sum without (state) (rank:ebpf_trace_cause_blocking:ratio_rate5m{state=~"user|kernel"}) / (sum without (state) (rank:ebpf_trace_state:ratio_rate5m{state=~"user|kernel"}) > 0) or 0 * sum without (state) (rank:ebpf_trace_cause_blocking:ratio_rate5m{state=~"user|kernel"})), 0))
          )
          or clamp_min(rank:ebpf_trace_cause_blocking:ratio_rate5m{state=~"preempted|throttled"} - rank:ebpf_trace_state:ratio_rate5m{state=~"preempted|throttled"} * ignoring (state) group_left () (sum without (state) (rank:ebpf_trace_cause_blocking:ratio_rate5m{state=~"user|kernel"}) / (sum without (state) (rank:ebpf_trace_state:ratio_rate5m{state=~"user|kernel"}) > 0) or 0 * sum without (state) (rank:ebpf_trace_cause_blocking:ratio_rate5m{state=~"user|kernel"})), 0)
          or rank:ebpf_trace_cause_blocking:ratio_rate5m{state=~"io|sleep"}

      # The job's other ranks preempt one that is late for another reason, as they spin.
      - record: rank:ebpf_trace_cause_own_job:ratio_rate5m
        expr: |
          (topk without (state) (1, rank:ebpf_trace_cause_work:ratio_rate5m{state=~"user|kernel|io|sleep"}) >= 0.15) + ignoring (state) group_left () (rank:ebpf_trace_cause_work:ratio_rate5m{state=~"preempted"} * ignoring (state, threads) group_left () clamp_max(rate(ebpf_trace_rank_preempted_by_job_seconds_total[5m]) / ((sum without (state) (rate(ebpf_trace_rank_state_seconds_total{state="preempted"}[5m])) + sum without (state) (rate(ebpf_trace_rank_other_threads_seconds_total{state="preempted"}[5m])) or sum without (state) (rate(ebpf_trace_rank_state_seconds_total{state="preempted"}[5m]))) > 0), 1))
          or (rank:ebpf_trace_cause_work:ratio_rate5m{state=~"preempted"} - (rank:ebpf_trace_cause_work:ratio_rate5m{state=~"preempted"} * ignoring (state, threads) group_left () clamp_max(rate(ebpf_trace_rank_preempted_by_job_seconds_total[5m]) / ((sum without (state) (rate(ebpf_trace_rank_state_seconds_total{state="preempted"}[5m])) + sum without (state) (rate(ebpf_trace_rank_other_threads_seconds_total{state="preempted"}[5m])) or sum without (state) (rate(ebpf_trace_rank_state_seconds_total{state="preempted"}[5m]))) > 0), 1))) and ignoring (state) (topk without (state) (1, rank:ebpf_trace_cause_work:ratio_rate5m{state=~"user|kernel|io|sleep"}) >= 0.15)
          or rank:ebpf_trace_cause_work:ratio_rate5m

      # A lead thread that sleeps, or waits in OpenMP, may be waiting for its other threads.
      - record: rank:ebpf_trace_cause_threads:ratio_rate5m
        expr: |
          sum without (threads) (rank:ebpf_trace_cause_own_job:ratio_rate5m{threads="lead", state!="sleep"} or rank:ebpf_trace_cause_own_job:ratio_rate5m{threads="others"})
          and ignoring (state) (
            sum without (state, threads) (rank:ebpf_trace_cause_own_job:ratio_rate5m{threads="lead", state!="sleep"}) < 0.6 * rank:ebpf_trace_lateness:ratio_rate5m
            and sum without (state, threads) (rank:ebpf_trace_cause_own_job:ratio_rate5m{threads="others"}) >= 0.5 * (rank:ebpf_trace_lateness:ratio_rate5m - sum without (state, threads) (rank:ebpf_trace_cause_own_job:ratio_rate5m{threads="lead", state!="sleep"}))
          )
          or ignoring (state) sum without (threads) (rank:ebpf_trace_cause_own_job:ratio_rate5m{threads="lead"})

      # The largest is the cause, if it is clear.
      - record: rank:ebpf_trace_cause:ratio_rate5m
        expr: |
          sum without (state) (label_replace(
            label_replace(
              topk without (state) (1, rank:ebpf_trace_cause_threads:ratio_rate5m)
              >= ignoring (state) group_left () 0.6 * sum without (state) (rank:ebpf_trace_cause_threads:ratio_rate5m)
              >= ignoring (state) group_left () 0.5 * rank:ebpf_trace_lateness:ratio_rate5m
              >= ignoring (state) group_left () 2 * sqrt(
                0.25 / increase(ebpf_trace_rank_samples_total[5m]) + on (slurm_job, launch, user, namespace) group_left () 0.25 / quantile by (slurm_job, launch, user, namespace) (0.5, increase(ebpf_trace_rank_samples_total[5m]) and ignoring (state, threads) rank:ebpf_trace_state:ratio_rate5m unless rank:ebpf_trace_lateness:ratio_rate5m)
              ),
              "cause", "$1", "state", "(.*)"
            ),
            "cause", "compute", "state", "user"
          ))
