"""What is saved: the envelope, the formats and their migrations."""
