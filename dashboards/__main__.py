"""`python -m dashboards [FOLDER]` generates the dashboards and the alerting rules."""

import json
import re
from pathlib import Path

import click
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards import cluster, cuda, health, job, libraries

_HERE = Path(__file__).parent


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False), default=_HERE / "grafana")
@click.option("--alerts", type=click.Path(dir_okay=False), default=_HERE / "rules/alerts.yml")
def main(folder: str, alerts: str) -> None:
    """Writes each dashboard's JSON into FOLDER, and the alerting rules to --alerts."""
    for page in (cluster.page(), job.page(), cuda.page(), health.page()):
        text = json.dumps(page, cls=JSONEncoder, indent=1, sort_keys=True)
        Path(folder, f"{page.uid}.json").write_text(text + "\n")
    template = (_HERE / "alerts.template.yml").read_text()
    rules = re.sub(r"@(\w+)@", lambda name: getattr(libraries, name[1]), template)
    Path(alerts).write_text(f"# Generated from alerts.template.yml by `python -m dashboards`.\n{rules}")


if __name__ == "__main__":
    main()
