"""The state as the program sees it: read-only views, drafts to change, and typed copies."""
