"""What the other packages share: argument checks, dtypes, errors and publishing."""
