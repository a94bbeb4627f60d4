"""Label files: their parsers, and the rules that pair them with images."""
