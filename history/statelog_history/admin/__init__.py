"""Removing from the log in ways that leave the proof standing, and backing it up."""
