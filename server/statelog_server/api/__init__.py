"""The HTTP API. app.py lists the groups of routes, and routing.py says how to add a route."""
