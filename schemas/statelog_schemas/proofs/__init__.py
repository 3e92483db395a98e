"""What shows that the log is intact: the Merkle tree, seals, receipts, exports and the audit of one agent."""
