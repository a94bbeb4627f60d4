"""What to label: finding an INPUT's sources, and a reader for each kind. No torch."""
