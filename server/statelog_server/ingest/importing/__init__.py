"""`statelog import`: files to JSON values, values to changes, and changes to records on the server."""
