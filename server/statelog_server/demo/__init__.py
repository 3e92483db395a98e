"""`statelog demo`: a small simulated fleet on a real pipeline."""
