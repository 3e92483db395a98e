"""`statelog mcp`: tools with which a coding assistant investigates, over the Model Context Protocol."""
