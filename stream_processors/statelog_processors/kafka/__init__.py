"""The parts of the Faust worker."""
