"""The access log in the store: its rows, and sealing, verifying, redacting and expiring them."""
