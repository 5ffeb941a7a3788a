"""Reading and writing record files, and the loader."""
