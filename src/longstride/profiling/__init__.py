"""`longstride profile`: where the time and the memory of an update go. Start reading at `command`."""
