"""What the rules on calls share: telling calls apart, comparing their results, and finding repetition."""
