"""Files of token ids: listing.py finds them, headers.py tells their format, borders.py their rows."""
