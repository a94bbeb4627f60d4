"""An OUTPUT: its tables, its ledger, commits to them, and scoring. No Ray and no torch.

`Output` reads one, `OutputWriter` is the driver's hold on it, and `Destination` is how a worker
adds to it. Nothing outside this package knows where its files lie.
"""

from pipeline.results.destination import Destination
from pipeline.results.output import Output
from pipeline.results.units import Unit
from pipeline.results.writer import OutputWriter, writing

__all__ = ["Destination", "Output", "OutputWriter", "Unit", "writing"]
