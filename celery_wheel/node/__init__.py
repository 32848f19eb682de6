"""A node, which is one `celery beat` process."""
