"""The order as arithmetic on arrays: permutations, dealing, skips, packing and mixing. There is no I/O here."""
