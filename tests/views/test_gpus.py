"""The GPUs of made-up jobs, in the live view, the page and the metrics."""

from dataclasses import replace

import pytest

from ebpf_trace.profile.gpus import Gpu, Xid
from ebpf_trace.views.html.page import to_html
from ebpf_trace.views.summary import summary_text
from tests.made_up_jobs import SECOND, process, profile, row
from tests.prometheus_server import check_metrics, total
from tests.views.test_metrics import Exporter, owner
from tests.views.test_screen import NASTY, shown

LAUNCHES = row("cuLaunchKernel", lib="cuda", category="launch")


def gpu(index, **fields):
    known = {"use": 0.9, "own_use": 0.9, "foreign_use": 0, "power_w": 500, "power_limit_w": 700, "lowered_ns": {}}
    known |= {"memory_bytes": 1 << 32, "total_memory_bytes": 1 << 36, "clock_mhz": 1900, "max_clock_mhz": 1980}
    return Gpu(f"GPU-{index}", index, observed_ns=6 * SECOND, xids_watched=True, **known | fields)


def rank(number, whole, recent=None, **fields):
    recent_gpus = (whole,) if recent is None else recent
    return process(LAUNCHES, **{"pid": 100 + number} | fields, rank=number, gpus=(whole,), recent_gpus=recent_gpus)


def words_of(text):
    return " ".join(text.split())


def test_the_live_view_shows_the_last_seconds_and_the_summary_the_whole_run():
    hot = gpu(1, use=0.5, clock_mhz=900, lowered_ns={"heat": 3 * SECOND})
    job = profile(rank(0, gpu(0)), rank(1, gpu(1), (hot,)), rank(2, gpu(2, xids=(Xid(79, 1, 0),), lost=True), ()))
    for keys in ("", "6"):
        text = words_of(shown(job, keys, width=100, height=40))
        assert "GPU use 70%" in text and "rank 2 2 - - - - - - - 79, lost rank 1 1 - 50% 90%" in text
        assert "900/1980 MHz heat 50% none rank 0" in text
    assert "rank 1 1 - 90% 90% 4.00 GiB (6%) 500/700 W 1900/1980 MHz no none" in words_of(summary_text(job))
    assert "GPU" not in shown(profile(process(LAUNCHES)), "6") + summary_text(profile(process(LAUNCHES)))


@pytest.mark.standard
def test_a_name_from_the_driver_stays_text():
    job = profile(rank(0, gpu(0, model=f"<b>{NASTY}")))
    assert "&lt;b&gt;[red]" in to_html(job) and "\x1b" not in summary_text(job)
    check_metrics(Exporter().text(job))


def test_an_unknown_figure_has_no_series_and_an_error_outlasts_its_rank():
    mig = gpu(3, mig=1, use=None, own_use=None, lowered_ns=None, xids=(Xid(31, 2, 1_700_000_000),))
    exporter = Exporter()
    found = exporter.scrape(rank(0, mig))
    assert [total(found, f"gpu_{name}_ratio") for name in ("use", "own_use", "lowered")] == [None] * 3
    assert total(found, "gpu_clock_hertz", rank="0", gpu="3:1") == 1.9e9
    found = exporter.scrape(rank(0, mig, (), ended=True))
    assert total(found, "gpu_clock_hertz") is None and total(found, "gpu_xid_time_seconds", xid="31") == 1_700_000_000


def test_a_crowd_of_gpus_stays_within_the_cap_and_costs_no_other_user_a_series():
    crowd = [rank(number, gpu(number % 8), **owner(1)) for number in range(400)]
    crowd[-1] = replace(crowd[-1], gpus=(gpu(7, xids=(Xid(48, 1, 1),)),))
    found = Exporter().scrape(*crowd, rank(0, gpu(0), pid=9, **owner(2, uid=2000)))
    assert total(found, "gpu_use_ratio", slurm_job="2") == 0.9 and total(found, "gpu_xid_time_seconds") == 1
    assert 0 < total(found, "folded", what="gpu") == 401 - total(found, "gpu_info")
