"""`longstride bench`. Private; `docs/benchmarks.md` has the method."""
