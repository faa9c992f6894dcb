"""Writes and runs a case for `promtool test rules`, on the rules as they are shipped. There is a sample each minute."""

import json

from tests.prometheus_server import RULES, promtool

FILES = [str(RULES / name) for name in ("recording.yml", "alerts.yml")]


def written(labels):
    return "{" + ",".join(f"{name}={json.dumps(str(value))}" for name, value in labels.items()) + "}"


def alert(name, at, summary=None, **labels):
    """With no summary, it must not be firing."""
    firing = {"exp_labels": {"severity": "warning"} | labels, "exp_annotations": {"summary": summary}}
    return {"alertname": f"EbpfTrace{name}", "eval_time": at, "exp_alerts": [firing] if summary else []}


def run_case(folder, inputs, *expected):
    case = {
        "interval": "1m",
        "input_series": inputs,
        "promql_expr_test": [each for each in expected if "expr" in each],
        "alert_rule_test": [each for each in expected if "alertname" in each],
    }
    order = ["ebpf-trace-recording", "ebpf-trace-causes", "ebpf-trace-jobs", "ebpf-trace-exporters"]
    (folder / "case.yml").write_text(json.dumps({"rule_files": FILES, "group_eval_order": order, "tests": [case]}))
    result = promtool("test", "rules", folder / "case.yml")
    assert result.returncode == 0, result.stdout + result.stderr
