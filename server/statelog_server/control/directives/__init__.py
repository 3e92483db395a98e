"""The server's side of directives. `service.py` puts the parts together, so start there."""
