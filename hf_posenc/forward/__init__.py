"""Long sequences in little memory: the chunked loss, losses on tails, and prefix reuse."""
