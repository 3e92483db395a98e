"""The HTTP API. Each module with a `router` is one group of routes."""
