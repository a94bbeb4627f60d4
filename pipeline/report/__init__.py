"""The HTML page, and boxes drawn on photos."""
