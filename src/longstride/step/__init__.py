"""One step, from `stepper.py` downwards. Private; `docs/architecture.md` walks through it."""
