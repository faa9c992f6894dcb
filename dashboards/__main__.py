"""`python -m dashboards [FOLDER]` generates the dashboards and the rules."""

import json
import re
from pathlib import Path
from textwrap import indent

import click
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards import causes, cluster, cuda, health, job, libraries

_HERE = Path(__file__).parent


def _filled(template: str) -> str:
    return re.sub(r"@(\w+)@", lambda name: getattr(libraries, name[1]), (_HERE / template).read_text())


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False), default=_HERE / "grafana")
@click.option("--alerts", type=click.Path(dir_okay=False), default=_HERE / "rules/alerts.yml")
@click.option("--recording", type=click.Path(dir_okay=False), default=_HERE / "rules/recording.yml")
def main(folder: str, alerts: str, recording: str) -> None:
    """Writes each dashboard's JSON into FOLDER, and the rules to --alerts and --recording."""
    for page in (cluster.page(), job.page(), cuda.page(), health.page()):
        text = json.dumps(page, cls=JSONEncoder, indent=1, sort_keys=True)
        Path(folder, f"{page.uid}.json").write_text(text + "\n")
    rules = _filled("alerts.template.yml")
    Path(alerts).write_text(f"# Generated from alerts.template.yml by `python -m dashboards`.\n{rules}")
    rules = _filled("recording.template.yml") + "\n" + indent(causes.rules(), " " * 6)
    Path(recording).write_text(
        f"# Generated from recording.template.yml and causes.py by `python -m dashboards`.\n{rules}"
    )


if __name__ == "__main__":
    main()
