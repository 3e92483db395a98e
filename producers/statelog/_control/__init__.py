"""Obeying directives, and having calls judged before they run."""
