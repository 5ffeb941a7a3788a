"""Object stores and web servers on loopback, for tests and benchmarks. `fixtures.py` is the way in."""
