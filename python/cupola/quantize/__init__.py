"""`quantize=`: which layers take fewer bits, their scales, and the error that comes of it."""
