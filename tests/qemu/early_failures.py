"""A plugin of pytest that prints each failure as it happens, since a guest may reach its time limit before the end."""

import pytest


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    if report.failed:
        print(f"\n{report.longreprtext}", flush=True)
