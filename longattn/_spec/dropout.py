"""The constants of the dropout hash."""

# The dropout hash, the same on every back end. All arithmetic is on uint32.
#   mix(x):  x ^= x >> 16;  x *= MIX[0];  x ^= x >> 15;  x *= MIX[1];  x ^= x >> 16
#   stream = (batch * query_heads + head) * STREAM
#   row    = mix(mix(low 32 bits of the seed + stream) + query)
#   column = mix(mix(high 32 bits of the seed + stream) + key)
#   a weight is kept, and divided by 1 - p, if mix(row ^ column) >= floor(p * 2**32)
DROPOUT_MIX = (0x7FEB352D, 0x846CA68B)
DROPOUT_STREAM = 0x9E3779B9
