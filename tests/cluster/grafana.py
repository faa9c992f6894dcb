"""A test double for Grafana: it fills in a dashboard's variables, and sends its panels' queries to Prometheus."""

import json
import math
import re
import time
from string import Template

from tests.cluster.nodes import ROOT

FOLDER = ROOT / "dashboards/grafana"
DASHBOARDS = {path.stem.removeprefix("ebpf-trace-"): json.loads(path.read_text()) for path in sorted(FOLDER.iterdir())}


def panels(dashboard):
    """Each with the title of its row."""
    heading = None
    for panel in dashboard["panels"]:
        if panel["type"] == "row":
            heading = panel["title"]
        else:
            yield heading, panel


class Page:
    """A dashboard as it is first opened: each variable is All, or has its `chosen` or else its first value."""

    def __init__(self, name, prometheus, **chosen):
        self._prometheus = prometheus
        self.panels = list(panels(DASHBOARDS[name]))
        self.values = {"__rate_interval": "1m", "__range": "1h"}
        self.choices = {}
        for variable in DASHBOARDS[name]["templating"]["list"]:
            if variable["type"] == "query":
                name = variable["name"]
                matches = (re.search(variable["regex"].strip("/"), each) for each in self._candidates(variable))
                self.choices[name] = offered = sorted({match[match.lastindex or 0] for match in matches if match})
                first = [chosen[name]] if chosen.get(name) in offered else offered[:1]
                self.values[name] = variable.get("allValue") or "".join(first).replace("\\", "\\\\")

    def _candidates(self, variable):
        query = self._filled(variable["query"])
        if match := re.fullmatch(r"query_result\((.*)\)", query):
            found = self._prometheus.query(match[1])
            return [",".join(f'{name}="{value}"' for name, value in labels.items()) for labels, _ in found]
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
        return self._prometheus.ask(f"label/{label}/values", **{"match[]": series})

    def _filled(self, text):
        return Template(text).substitute(self.values)

    def numbers(self, target):
        """The labels and the latest value of each series that has a number."""
        query, now = self._filled(target["expr"]), time.time()
        if target["instant"]:
            found = self._prometheus.query(query)
        else:
            answer = self._prometheus.ask("query_range", query=query, start=now - 60, end=now, step=5)
            found = [(series["metric"], float(series["values"][-1][1])) for series in answer["result"]]
        return [(labels, value) for labels, value in found if math.isfinite(value)]

    def shown(self, title):
        """The numbers of a panel's first query."""
        [panel] = [panel for _, panel in self.panels if panel["title"] == title]
        return self.numbers(panel["targets"][0])

    def blanks(self, wanted):
        """The queries with no data, or none for their legend, in the rows whose title is `wanted`."""
        targets = [(panel, target) for row, panel in self.panels if wanted(row) for target in panel["targets"]]
        assert targets
        return [f"{panel['title']} ({target['refId']})" for panel, target in targets if not self._has_data(target)]

    def _has_data(self, target):
        # A Slurm job has neither of these labels.
        named = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) - {"namespace", "launch"}
        return any(named <= labels.keys() for labels, _ in self.numbers(target))
