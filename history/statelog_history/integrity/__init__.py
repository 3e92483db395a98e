"""Proving that the log is intact: the keys, the tree, sealing and verification."""
