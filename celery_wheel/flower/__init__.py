"""Pages, REST and metrics inside Flower.

Each feature has a folder with its pages, their templates, its actions and its REST routes, and is listed in `site`.
What they share is in `web`.
"""
