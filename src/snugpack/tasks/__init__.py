"""Each module turns a recipe into a job for one ``task``; see ``job.Task``."""
