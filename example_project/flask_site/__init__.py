"""A Flask site that takes orders. docs/flask.md says how to run it."""

from flask import Flask
from video import settings as video

from flask_site import orders


def create_app() -> Flask:
    app = Flask(__name__)
    app.config["DATABASE"] = video.DATA / "flask_site.sqlite3"
    app.config["CELERY"] = {
        "broker_url": video.broker_url,
        "broker_transport": video.broker_transport,
        "broker_transport_options": video.broker_transport_options,
        "task_default_queue": "flask_site",
        "beat_scheduler": "celery_wheel:WheelScheduler",
        "wheel_url": f"sqlite:///{video.DATA / 'flask_site_wheel.sqlite3'}",
    }
    orders.wheel.init_app(app)
    app.register_blueprint(orders.pages)
    with app.app_context():
        orders.query("CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, state TEXT NOT NULL)")
        # With gunicorn's --preload this opens the store before the fork, which is safe.
        orders.wheel.schedules.put("sales", orders.count_sales, 3600)
    return app
