"""Numbers in blocks of rows, and sums over them on threads, devices and hosts."""
