"""The language that optimizers are written in. Private; `docs/adding-an-optimizer.md` teaches it."""
