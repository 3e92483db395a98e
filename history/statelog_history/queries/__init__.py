"""The questions that can be asked of the stored log, one kind to a module."""
