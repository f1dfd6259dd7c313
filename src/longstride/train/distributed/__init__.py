"""Training on several ranks: starting them, their messages, and spreading a model over them."""
