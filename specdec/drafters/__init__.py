"""The drafter protocol (`base`), then one method a file."""
