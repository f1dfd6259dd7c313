"""The search for settings, which `ls.advise` and the commands share. It knows nothing of recipes or of the trainer.

`stages` says which trials are run, `ladder` runs them within a budget, and `record` keeps their results.
"""
