"""Who is calling, and what they may do. Nothing here knows of HTTP."""
