"""The log in ClickHouse: its tables, its writer, and the two ways to reach it."""
