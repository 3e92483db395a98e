"""What travels on the topics other than the mutation topic."""
