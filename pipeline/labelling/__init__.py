"""Planning, and one unit of work: reader, then detector, then results. No Ray."""
