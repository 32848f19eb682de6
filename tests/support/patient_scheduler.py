"""A scheduler for tests of several nodes in which none fails."""

from functools import partial

from celery_wheel import WheelScheduler
from celery_wheel.base.instants import SECOND_US
from celery_wheel.cluster.rules.takeover import FailureDetector
from celery_wheel.node.node import Environment, Node

_SILENCE_US = 60 * SECOND_US


class PatientScheduler(WheelScheduler):
    """Takes over only after a minute of silence, where a second's stall is otherwise enough.

    A takeover moves partitions, may repeat messages, and has the stalled node log errors. Give the app a long
    `wheel_session_timeout` too.
    """

    def _make_node(self):
        node = super()._make_node()
        environment = Environment(failure_detector=partial(FailureDetector, _SILENCE_US))
        return Node(
            self, node.settings, node.entries, node.store, node.publisher, node.last_runs, environment
        )
