"""One file for each operator or family. A file placed here is found by itself."""
