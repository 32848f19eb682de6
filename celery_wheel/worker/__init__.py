"""Our part of `celery worker`, all in its main process.

A message goes from `reception` to `admission`, which lets it into the pool once `tracker` has claimed its run.
The broker owns the message throughout: it is acknowledged only when Celery would do so, and the store only vetoes.
"""
