"""A GPU MODE problem: a folder with a task.yml."""
