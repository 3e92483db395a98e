"""SQL that clients send: the gate, its results, and the cookbook."""
