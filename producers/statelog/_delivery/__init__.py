"""Where a record goes once it is made: the journal, the shipper, and reading the past back."""
