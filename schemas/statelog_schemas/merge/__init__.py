"""Combining changes that were made apart: the three-way merge, and replicas of a shared resource."""
