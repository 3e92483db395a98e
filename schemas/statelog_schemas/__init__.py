"""Records, values, deltas and hashes: what every other part of statelog agrees on. No I/O."""
