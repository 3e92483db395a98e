"""Proving that the log is intact, and removing from it in ways that leave the proof standing."""

from statelog_history.integrity.auditor import Auditor

__all__ = ["Auditor"]
