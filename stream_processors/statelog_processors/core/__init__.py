"""The fold and the two stages that run rules on it. No I/O: tables and times are arguments."""
