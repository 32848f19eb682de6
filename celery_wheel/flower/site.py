"""Every page and route. A new feature adds its modules here, and its tab if it has one."""

from celery_wheel.api import Wheel
from celery_wheel.flower.blackouts import pages as blackout_pages
from celery_wheel.flower.blackouts import rest as blackout_rest
from celery_wheel.flower.cluster import pages as cluster_pages
from celery_wheel.flower.cluster import rest as cluster_rest
from celery_wheel.flower.holds import pages as hold_pages
from celery_wheel.flower.holds import rest as hold_rest
from celery_wheel.flower.limits import pages as limit_pages
from celery_wheel.flower.limits import rest as limit_rest
from celery_wheel.flower.overview import pages as overview_pages
from celery_wheel.flower.overview import rest as overview_rest
from celery_wheel.flower.runs import actions as run_actions
from celery_wheel.flower.runs import pages as run_pages
from celery_wheel.flower.runs import rest as run_rest
from celery_wheel.flower.schedules import actions as schedule_actions
from celery_wheel.flower.schedules import editor
from celery_wheel.flower.schedules import pages as schedule_pages
from celery_wheel.flower.schedules import rest as schedule_rest
from celery_wheel.flower.web.openapi import describe
from celery_wheel.flower.web.routing import Json, Routes
from celery_wheel.flower.workflows import actions as workflow_actions
from celery_wheel.flower.workflows import pages as workflow_pages
from celery_wheel.flower.workflows import rest as workflow_rest

# Each is the name of a feature's folder, and the path of its first page.
TABS = ("overview", "schedules", "runs", "workflows", "blackouts", "holds", "limits", "cluster")

_MODULES = (
    *(overview_pages, overview_rest),
    *(schedule_pages, schedule_actions, editor, schedule_rest),
    *(run_pages, run_actions, run_rest),
    *(workflow_pages, workflow_actions, workflow_rest),
    *(blackout_pages, blackout_rest),
    *(hold_pages, hold_rest),
    *(limit_pages, limit_rest),
    *(cluster_pages, cluster_rest),
)
ROUTES = Routes(route for module in _MODULES for route in module.routes)


@ROUTES.rest("GET", "/openapi.json", answer=Json)
def get_openapi(wheel: Wheel) -> Json:
    """Get this description."""
    return describe(ROUTES)
