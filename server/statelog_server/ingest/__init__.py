"""Records that the server writes itself: from JSON, from imported files, and to settle a divergence."""
