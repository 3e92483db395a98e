"""What the server decides about agents while they run."""
