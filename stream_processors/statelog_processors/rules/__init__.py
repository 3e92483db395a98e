"""Rule kinds and rules files. `loader.KINDS` lists the kinds."""
