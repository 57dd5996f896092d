"""Drop-in replacements for helpers that people paste into their training code.

Import one of `byol`, `stylegan2` and `bundle`. docs/moving-over.md describes them.
"""
