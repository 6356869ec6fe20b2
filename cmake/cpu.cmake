# Build rules of the CPU back end.
