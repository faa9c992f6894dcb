"""A folder of results: SEED.json is a job's profile, and SEED.truth its truth."""

import json
from dataclasses import asdict
from pathlib import Path

from benchmarks.verdicts.cost import Clock
from benchmarks.verdicts.jobs import Job
from benchmarks.verdicts.running import Programs, run
from benchmarks.verdicts.score import Result
from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.profile.file import read


def run_and_keep(job: Job, programs: Programs, folder: Path) -> Result:
    """The findings are those that the command itself wrote."""
    profile, truth = folder / f"{job.seed}.json", folder / f"{job.seed}.truth"
    profile.unlink(missing_ok=True)
    truth.unlink(missing_ok=True)
    clock = run(job, programs, profile)
    truth.write_text(json.dumps({"job": asdict(job), "clock": asdict(clock)}, indent=1) + "\n")
    return Result(job, clock, read(profile).findings)


def kept_truths(folder: Path) -> list[tuple[Job, Clock]]:
    truths = [json.loads(path.read_text()) for path in folder.glob("*.truth")]
    pairs = [(Job(**each["job"] | {"late": tuple(each["job"]["late"])}), Clock(**each["clock"])) for each in truths]
    return sorted(pairs, key=lambda pair: pair[0].seed)


def judge_again(job: Job, clock: Clock, folder: Path) -> Result:
    """The findings are those of the present analysis."""
    return Result(job, clock, with_findings(read(folder / f"{job.seed}.json")).findings)
