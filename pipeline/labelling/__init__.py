"""One unit of work, from bytes to tables, and the record of which units are done. No Ray."""
