"""Tells whether Django's test environment is set up, which Django records only in a private class."""

import sys


def is_under_test() -> bool:
    """Whether `setup_test_environment` is in force, as it is under Django's runner and under pytest-django."""
    utils = sys.modules.get("django.test.utils")
    return utils is not None and hasattr(utils._TestState, "saved_data")
