"""The step store: the disk is the record of what has been done."""
