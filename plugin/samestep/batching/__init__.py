"""Rows and batches in memory: picking, joining, collating, digesting and pickling them."""
