"""From an optimizer's function in plain torch to the passes that a back end runs."""
