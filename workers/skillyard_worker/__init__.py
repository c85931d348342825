"""The Celery worker, its supervisor, and the runners in which skill code lives."""
