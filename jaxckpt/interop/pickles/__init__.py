"""Reads pickles without running them.

`machine` turns the opcodes into a graph of inert nodes. `rules` then turns the graph into a stored
tree, with a rule for each name on its allow-list and one that keeps the fields of all else.
"""
