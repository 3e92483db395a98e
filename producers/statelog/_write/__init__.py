"""How a call on an agent becomes a record: taking turns, blocks, undo and crashes."""
