"""Everything that touches a stock model: layouts, probes, the chunked head and ``packed``."""
