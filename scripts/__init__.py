"""Commands for maintainers. Run them from the repository's root."""
