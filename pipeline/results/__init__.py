"""An OUTPUT: its tables, its ledger, commits to them, and scoring. No Ray and no torch."""
