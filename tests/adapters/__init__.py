"""Put no script here: Python would put this folder on its path, and `datasets` below would hide the library."""
