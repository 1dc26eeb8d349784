"""One class for each image."""

from cyca.tasks.base import Task

TASK = Task("classifier", "classification", "class folders, a list or a CSV", lambda layout: True)
