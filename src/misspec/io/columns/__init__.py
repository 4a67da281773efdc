"""What a column holds: numbers, labels or dates, decided once from the cells of any source."""
