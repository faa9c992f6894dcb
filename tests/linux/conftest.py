from tests.drivers.puppet import *  # noqa: F403
