"""What each command does, as a Python function. Ray and torch load only when needed."""
