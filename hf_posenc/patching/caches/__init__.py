"""What our attention keeps beside a KV cache, and the smaller cache of streaming heads."""
