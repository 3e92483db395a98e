"""What a running service is made of: its settings, threads, pipeline, logs and metrics."""
