"""Everything that is checked on the tables, before any torch object is made."""
