# The types of `_native`, by subject. No such package exists at run time.
