import re
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support import wait_for
from tests.support.flower import Visitor

DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture(params=["flower", "node"])
def scrape(request, site, closing):
    visitor = closing(Visitor(site.url if request.param == "flower" else site.node_url))

    def scrape():
        families = text_string_to_metric_families(visitor.get("/metrics").text)
        return [sample for one in families if one.name.startswith("celery_wheel_") for sample in one.samples]

    return scrape


def total(samples, name, **labels):
    found = (one for one in samples if one.name == f"celery_wheel_{name}")
    return sum(one.value for one in found if labels.items() <= one.labels.items())


def test_a_firing_is_counted_without_its_name(scrape, api, name):
    before = total(scrape(), "sent_total")
    api("POST", "/runs", {"task": "proj.note", "key": name})
    wait_for(lambda: total(scrape(), "sent_total") > before, 60)
    samples = scrape()
    assert total(samples, "lateness_seconds_bucket", le="+Inf") == total(samples, "sent_total")
    assert total(samples, "node_partitions") == 256
    assert [total(samples, "pool_workers", pool=pool) for pool in ("default", "reports")] == [1, 0]
    assert {label for one in samples for label in one.labels} == {
        "node",
        "le",
        "pool",
        "state",
        "kind",
        "severity",
        "limit",
    }
    assert not re.search(f"{name}|proj|nightly", str(samples))


def test_the_manual_and_the_alert_rules_name_real_metrics(scrape):
    real = {one.name for one in scrape()}
    (group,) = yaml.safe_load((DOCS / "alerts.yml").read_text())["groups"]
    assert set(re.findall(r"celery_wheel_\w+", " ".join(rule["expr"] for rule in group["rules"]))) <= real
    manual = (DOCS / "metrics.md").read_text()
    short = {re.sub("^celery_wheel_|_(bucket|count|sum)$", "", name) for name in real}
    assert [name for name in short if f"`{name}`" not in manual] == []
