"""The HTTP API, the console, the command line and the two ways to run the pipeline."""
