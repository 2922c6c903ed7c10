"""The one model of an engine, which every verb uses.

`view` reads an engine, `model` says which engines a model has, `inventory` what they hold, `support` whether a call
may run, and `operation` runs it on every rank.
"""
