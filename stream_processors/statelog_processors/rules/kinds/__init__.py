"""The kinds of rule that a rules file can name. `loader.KINDS` lists them."""
