"""What each route of the HTTP API takes and gives. The server and the client both work from these.

A request is a dataclass that names its route and its answer; request.py says how. An answer is a
TypedDict, so a large one is written and read as plain JSON, with no model built on the way.
Nothing here imports pydantic. The server gives these classes to it, to check requests and for OpenAPI.
"""
