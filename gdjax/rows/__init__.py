"""Arrays, frames and files as blocks of rows, and sums over those blocks."""
